"""An acceptance of four nodes in network namespaces: sound, with a slow link, and with a spare."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import seatrial
from rig.hall import hall_of

# Each link has 1 Gbit/s, which is 0.125 GB/s, and the throttled one a quarter of that.
CONTRACT = """\
cluster: four nodes in namespaces
devices: 4
clauses:
  - {metric: screen/nodes_failed, at_most: 0, minutes: 0.2}
  - {metric: doctor/all_reduce_gb_per_s, at_least: 0.08 GB/s}
  - {workload: dense_8b_tiny, metric: numerics/failed_checks, at_most: 0}
  - {workload: dense_8b_tiny, metric: train/sustained_tokens_per_s_per_device, at_least: 500}
"""
SLOW = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keeps the three packs")
    arguments, is_met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as name, hall_of(5, folder := Path(name)) as hall:
        (contract := folder / "contract.yaml").write_text(CONTRACT)
        for case, left_out, expected in (
            ("sound", 5, "pass"),
            ("throttled", 5, "fail"),
            ("replaced", SLOW, "pass"),
        ):
            if case == "throttled":
                hall.plant(SLOW, "throttled")
            words = [*hall.overrides(), f"launcher.exclude=hall-{left_out}", f"home={folder}/home"]
            began, out = time.monotonic(), (arguments.out or folder) / case
            found = seatrial.accept(contract, *words, f"out={out}").acceptance
            print(f"{case}: {found.verdict}, in {time.monotonic() - began:.0f} s")
            for one in found.clauses:
                print(f"  {one.outcome:13}{one.metric} {one.value:.4g} {one.cause or one.detail}")
            names_it = all(f"hall-{SLOW}" in one.cause for one in found.having("fail"))
            is_met &= found.verdict == expected and names_it
    print("met" if is_met else "MISSED")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
