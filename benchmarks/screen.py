"""How well the screen names bad nodes: planted, simulated, and none on a sound machine."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np

import seatrial
from rig.field import series
from rig.hall import CHECKS, hall_of
from rig.simulated_fleet import SimulatedFleet, with_bad_nodes
from seatrial.launch.nodes import kept_warm
from seatrial.launch.spec import Cluster
from seatrial.stages.screen.record import Screen
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.screen.stage import screen_cluster

FAULTS = ("throttled", "lossy", "flapping", "starved", "slows", "miscomputes", "dead", "hung")
SOUND_NODES = 3
STEPS_A_WINDOW = 10


def planted(arguments: argparse.Namespace, folder: Path) -> bool:
    """The burn is 0.6 of the screen, and its last quarter must come after the minute."""
    faults, out = dict(enumerate(FAULTS, 1)), arguments.out or folder / "out"
    with hall_of(len(faults) + SOUND_NODES, folder) as hall:
        for node, fault in faults.items():
            hall.plant(node, fault, arguments.minute)
        settings = [f"screen.minutes={2.2 * arguments.minute / 60}", "screen.hang_seconds=20"]
        settings += ["screen.at_once=2", f"home={folder}", f"out={out}"]
        seatrial.run(*hall.overrides(), *settings, command="screen")
    is_right = True
    for number, node in enumerate(Screen.of_run(out).nodes, 1):
        fault, failed = faults.get(number), {f.check for f in node.findings if f.outcome == "fail"}
        is_right &= bool(failed & CHECKS[fault]) if fault else not failed
        print(f"{fault or 'sound':12} {node.outcome:8}", *(f.message for f in node.findings[:1]))
    return is_right


def real_noise(logs: Path) -> np.ndarray:
    """The speed of ten steps over that of their run, in Megatron's logs."""
    factors = []
    for file in sorted(logs.glob("megatron*.json")):
        seconds = np.array([*series(file, "iteration-time").values()][3:])
        if count := len(seconds) // STEPS_A_WINDOW:
            means = seconds[: count * STEPS_A_WINDOW].reshape(count, -1).mean(1)
            factors.append(np.median(means) / means)
    return np.concatenate(factors)


def simulated(arguments: argparse.Namespace, _: Path) -> bool:
    noise = real_noise(arguments.logs)
    low, high = np.percentile(noise, [1, 99])
    print(f"{len(noise)} noise factors, of which 98% are from {low:.3f} to {high:.3f}.")
    is_right = True
    for variation, windows in product(arguments.variations, arguments.windows):
        tally, rounds = Counter[tuple[bool, str]](), 0
        for seed in range(arguments.seeds):
            fleet = SimulatedFleet(1024, seed, 8, variation, noise, rack_size=32 * (seed % 2))
            fleet.windows = windows
            bad, screen = with_bad_nodes(fleet), fleet.screen()
            tally.update((node.host in bad, node.outcome) for node in screen.nodes)
            rounds = max(rounds, screen.rounds)
        bad, sound = (sum(n for key, n in tally.items() if key[0] == side) for side in (1, 0))
        found, wronged = tally[True, "fail"] / bad, tally[False, "fail"] / sound
        print(
            f"Devices vary by {variation:.1%}, and a measurement has {windows} windows. "
            f"Of {bad} bad nodes {found:.1%} failed and "
            f"{tally[True, 'suspect'] / bad:.1%} are suspect. Of {sound:,} sound ones "
            f"{wronged:.3%} and {tally[False, 'suspect'] / sound:.2%}. Rounds: at most {rounds}.",
            flush=True,
        )
        is_right &= found >= 0.99 and wronged < 0.001 and rounds <= 12
    return is_right


def sound(arguments: argparse.Namespace, folder: Path) -> bool:
    outcomes, spec = Counter[str](), ScreenSpec(minutes=arguments.minutes)
    with kept_warm():
        for number in range(20):
            screen, _ = screen_cluster(spec, Cluster(), "fp32", folder / str(number))
            outcomes.update(node.outcome for node in screen.nodes)
    print("Twenty screens of this machine:", dict(outcomes))
    return not outcomes["fail"]


def main() -> int:
    parts = {"planted": planted, "simulated": simulated, "sound": sound}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--logs", type=Path, help="the folder with Megatron's reference curves")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--variations", type=float, nargs="+", default=[0.01])
    # The shortest stretch that is judged, a burn's last quarter, has three.
    parser.add_argument("--windows", type=int, nargs="+", default=[3])
    parser.add_argument("--minute", type=float, default=60, help="seconds until a fault shows")
    parser.add_argument("--minutes", type=float, default=0.1, help="of each sound screen")
    parser.add_argument("--out", type=Path, help="keeps the screen of the planted faults")
    arguments, met = parser.parse_args(), []
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            met.append(parts[part](arguments, Path(folder)))
            print(f"{part}: {'met' if met[-1] else 'MISSED'}, in {time.monotonic() - began:.0f} s")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
