"""The planner's errors on published runs, with each model and each source left out of its fit."""

import argparse
import math
from pathlib import Path
from statistics import fmean, median

from seatrial.stages.plan.baselines import read_published
from seatrial.stages.plan.validation import Validation


def summary(errors: list[float]) -> str:
    shares = [abs(math.expm1(error)) for error in errors]
    return f"{median(shares):.1%} / {fmean(shares):.1%} / {max(shares):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="such as published/runs.csv")
    tables = parser.parse_args().tables
    by_table = {table.name: read_published([table]) for table in tables}
    runs = [run for some in by_table.values() for run in some]
    validation = Validation(runs)
    by_model = {id(one.run): one.error for one in validation.by_model()}
    by_source = {id(one.run): (one.error, half) for one, half in validation.spreads_by_source()}
    nvidia = [run for run in runs if "Ascend" not in run.profile.name]
    subsets = {
        "all": runs,
        "NVIDIA": nvidia,
        **{
            f"NVIDIA, in {name}": [r for r in some if r in nvidia]
            for name, some in by_table.items()
        },
        "Ascend": [run for run in runs if run not in nvidia],
        "with experts": [run for run in runs if run.load.shape.experts],
        **{name: [run for run in runs if run.source == name] for name in validation.sources},
    }
    print("Median / mean / largest error. The intervals are with the row's source left out.\n")
    print("| rows | as shipped | model left out | source left out | inside | median half-width |")
    print("|---" * 6 + "|")
    for name, some in filter(lambda pair: pair[1], subsets.items()):
        unseen = [by_source[id(run)] for run in some]
        cells = [
            summary([math.log(run.predicted() / run.measured) for run in some]),
            summary([by_model[id(run)] for run in some]),
            summary([error for error, _ in unseen]),
            f"{fmean(abs(error) <= half for error, half in unseen):.0%}",
            f"{math.expm1(median(half for _, half in unseen)):.0%}",
        ]
        print(f"| {name} ({len(some)}) | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
