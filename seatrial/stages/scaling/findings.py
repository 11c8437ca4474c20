"""A law and its runs, as metrics, tables and notices."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from seatrial.core.files import write_csv
from seatrial.core.results import Findings
from seatrial.core.updates import Notice, Sink
from seatrial.stages.scaling.forms import ALPHA, BETA, LOG_E
from seatrial.stages.scaling.law import UNTESTED_DRIFT, WILD, Law
from seatrial.stages.scaling.optimum import Costs, optima
from seatrial.stages.scaling.solver import Floats
from seatrial.stages.scaling.tables import TableRun

_WHY_LEFT_OUT = {
    "brief": "had fewer tokens than parameters",
    "wild": f"lay over {WILD:.0%} from the law",
}


def law_findings(law: Law, costs: Costs, budget: float, unique: float | None) -> Findings:
    assert law.doubt is not None  # a fitted law has it
    modelled = {"E": law.e, "A": law.a, "B": law.b, "alpha": law.alpha, "beta": law.beta}
    if law.form == "repeated":
        modelled |= {"data_decay": law.data_decay, "size_decay": law.size_decay}
    if law.doubt.holdout_error is not None:
        modelled["holdout_error"] = law.doubt.holdout_error
    draws = law.doubt.fit.draws
    resampled = {"E": np.exp(draws[:, LOG_E]), "alpha": draws[:, ALPHA], "beta": draws[:, BETA]}
    if not law.doubt.known.is_one_line:
        params, tokens = optima(law.doubt, costs, budget, unique)
        modelled |= {
            "budget_flops": budget,
            "optimal_params": params[0],
            "optimal_tokens": tokens[0],
        }
        resampled |= {"optimal_params": params, "optimal_tokens": tokens}
    for name, values in resampled.items():
        low, high = np.percentile(values, [5, 95])
        modelled |= {
            f"{name}_low": min(low, modelled[name]),
            f"{name}_high": max(high, modelled[name]),
        }
    return Findings(
        modelled={f"scaling/{name}": float(value) for name, value in modelled.items()},
        environment={"scaling_form": law.form},
    )


def tell_doubts(law: Law, sink: Sink) -> None:
    for why, count in Counter(law.left_out.values()).items():
        sink(Notice(f"{count} of the runs {_WHY_LEFT_OUT[why]}, and were left out of the fit."))
    if law.doubt and (law.doubt.known.tokens < law.doubt.known.params).mean() > 0.5:
        sink(
            Notice("Most runs have fewer tokens than parameters. If tokens are in billions, add B.")
        )
    if law.doubt and law.doubt.known.is_one_line:
        sink(
            Notice(
                "The runs' sizes and lengths rise together, so they cannot identify alpha, beta or "
                "the best size. Train one size for several lengths."
            )
        )
    elif law.unidentified:
        apart = " apart from the other, which it is tied to" * (law.form == "tied")
        apart *= len(law.unidentified) == 1
        sink(
            Notice(
                f"The runs cannot identify {' or '.join(law.unidentified)}{apart}, so the best "
                "size is rough. A wider or longer ladder would firm it up."
            )
        )
    if law.doubt and law.doubt.holdout_error is None:
        sink(
            Notice(
                "The runs are too few to test how the law extrapolates, so intervals assume an "
                f"error of {UNTESTED_DRIFT:.0%} for each 2.7 times the compute."
            )
        )


def write_points(columns: Mapping[str, Sequence[object]], out: Path) -> Findings:
    file = write_csv(out / "points.csv", list(columns), zip(*columns.values(), strict=True))
    return Findings(files={"scaling/points": file})


def write_predictions(law: Law, runs: Sequence[TableRun], out: Path) -> Findings:
    sizes = [[getattr(run, x) for run in runs] for x in ("params", "tokens", "unique_tokens")]
    losses, margins = law.losses(*sizes), law.margins(*sizes)
    ends: list[Floats] = [losses, losses / margins, losses * margins]
    rows = zip(*sizes[:2], *(one.tolist() for one in ends), strict=True)
    file = write_csv(
        out / "predictions.csv", ["params", "tokens", "loss", "loss_low", "loss_high"], rows
    )
    return Findings(files={"scaling/predictions": file})
