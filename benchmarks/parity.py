"""Every supported layout of up to `--ranks` ranks, for 20 fp32 steps, against a plain torch loop.

The tests run each dimension and a few combinations; this runs them all. Each dimension is 1 or 2.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rig.families import TINY_FAMILIES
from rig.jobs import write_tokens
from rig.layouts import SHAPES, job_named, run_by_size, worst_errors
from rig.oracle import train_plainly
from seatrial.core.errors import BadInput
from seatrial.distributed.layout import check_layout
from seatrial.launch.nodes import kept_warm

AXES = ("dp", "tp", "pp", "sp", "cp", "ep")
MODELS = (*SHAPES, "dense mask_documents=true", *TINY_FAMILIES)
TOLERANCE = 1e-4
# At the usual 0.01, one rounding sends a token to another expert, and the curves part. transformers
# then differs from itself by as much, when its weights are changed in their last bit.
RATES = dict.fromkeys(("qwen3_moe", "deepseek_v2", "deepseek_v3"), 2e-3)
# Each layout also runs with all of these that it accepts.
OPTIONS = ("offload=true", "overlap=true bucket_mib=0.01", "tp_overlap=true", "recompute=full")


def is_supported(case: str, ranks: range, folder: Path) -> bool:
    job = job_named(case, folder, folder)
    try:
        check_layout(job.layout, job.shape, job.seq_len, job.precision)
    except BadInput:
        return False
    return job.layout.ranks in ranks


def cases(model: str, ranks: range, folder: Path) -> Iterator[str]:
    for sizes, zero in product(product((1, 2), repeat=len(AXES)), range(4)):
        split = [f"{axis}=2" for axis, size in zip(AXES, sizes, strict=True) if size > 1]
        case = " ".join([model, *split, f"zero={zero}"])
        if is_supported(case, ranks, folder):
            yield case
            for option in OPTIONS:
                case += f" {option}" * is_supported(f"{case} {option}", ranks, folder)
            yield case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--from-ranks", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    ranks, errors = range(arguments.from_ranks, arguments.ranks + 1), {}
    with tempfile.TemporaryDirectory() as name, kept_warm():
        folder = Path(name)
        tokens = write_tokens(folder / "tokens")
        for model in arguments.models:
            rate = {"lr": RATES[model]} if model in RATES else {}
            reference = train_plainly(job_named(model, tokens, folder, **rate), folder / model)
            wanted = [*cases(model, ranks, folder)]
            jobs = [job_named(case, tokens, folder, export=None, **rate) for case in wanted]
            histories = run_by_size(jobs, folder)
            own = {case: worst_errors(histories[case], reference) for case in wanted}
            print(
                f"{model}: {len(own)} layouts, at worst {max(map(max, own.values())):.1e}",
                flush=True,
            )
            errors |= own
    wrong = [case for case in errors if not max(errors[case]) < TOLERANCE]
    for case in wrong:
        print("wrong: {}: loss {:.1e}, gradient norm {:.1e}".format(case, *errors[case]))
    loss, norm = map(max, zip(*errors.values(), strict=True))
    print(f"{len(errors) - len(wrong)} of {len(errors)} layouts are within {TOLERANCE:g}.")
    print(f"The worst step's relative error: loss {loss:.1e}, gradient norm {norm:.1e}.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
