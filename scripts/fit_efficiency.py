"""Fits the planner to tables of measured runs, and rewrites its constants in conf/.

A CPU's runs refit the CPU alone. Accelerators are fitted together, so give all of their tables.
"""

import argparse
from pathlib import Path
from typing import Any

import yaml

from seatrial.backends.profiles import shipped_profiles
from seatrial.stages.plan.baselines import read_published
from seatrial.stages.plan.machine import family_of
from seatrial.stages.plan.runs import fit_efficiency
from seatrial.stages.plan.validation import Validation

CONF = Path(__file__).parents[1] / "conf"
HEADER = "# Written by scripts/fit_efficiency.py. docs/planning.md says what each constant means.\n"


def write(name: str, tree: dict[str, Any]) -> None:
    text = yaml.safe_dump(tree, default_flow_style=None, width=200)
    (CONF / name).write_text(HEADER + text, "utf-8")
    print(f"conf/{name}:\n{text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path)
    runs = read_published(parser.parse_args().tables)
    tree = yaml.safe_load((CONF / "efficiency.yaml").read_text("utf-8"))
    if on_hosts := [run for run in runs if run.profile.is_host]:
        tree["cpu"] = {"seatrial": fit_efficiency(on_hosts).model_dump(exclude_unset=True)}
    if others := [run for run in runs if not run.profile.is_host]:
        if len({run.source for run in others}) < 2:
            parser.error("the intervals need accelerators' runs from two sources or more")
        fit, uncertainty = Validation(others).shipped()
        tree = {"cpu": tree["cpu"]}
        for device in shipped_profiles().keys() & uncertainty.devices:
            profile = shipped_profiles()[device]
            has_mindspeed = "mindspeed" in uncertainty.covered[family_of(profile)]
            megatrons = ["mindspeed"] if has_mindspeed else ["megatron", "megatron_unfused"]
            tree[device] = {
                software: {
                    name: float(f"{value:.3g}")
                    for name, value in fit.efficiency(profile, software)
                    .model_dump(exclude_unset=True)
                    .items()
                }
                for software in ("fsdp", "fsdp_compiled", *megatrons)
            }
        write("uncertainty.yaml", uncertainty.model_dump(mode="json"))
    write("efficiency.yaml", tree)


if __name__ == "__main__":
    main()
