"""How well the fit extrapolates: on Chinchilla's points, and its intervals in simulation."""

import argparse
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np

from seatrial.stages.scaling.law import Law, Observation, fit_law
from seatrial.stages.scaling.tables import read_runs

Truth = Callable[[float, float], float]


def hoffmann(params: float, tokens: float) -> float:
    return 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28


def kaplan(params: float, tokens: float) -> float:
    """Kaplan et al.'s law, which none of our forms can express."""
    return ((8.8e13 / params) ** (0.076 / 0.095) + 5.4e13 / tokens) ** 0.095


TRUTHS: dict[str, Truth] = {
    "one exponent": lambda n, d: 1.8 + 480 / n**0.35 + 1500 / d**0.35,
    "two exponents": hoffmann,
    "Kaplan's form": kaplan,
}


def judged(law: Law, runs: list[Observation]) -> str:
    sizes = np.array([(run.params, run.tokens, run.loss) for run in runs]).T
    ratios = law.losses(*sizes[:2]) / sizes[2]
    inside = np.abs(np.log(ratios)) < np.log(law.margins(*sizes[:2]))
    return f"{np.median(np.abs(ratios - 1)):.2%} ({inside.mean():.0%} inside)"


def extrapolate(table: Path, exclude: str | None) -> None:
    runs = read_runs(table, with_loss=True, exclude=exclude)
    points = [Observation(r.params, r.tokens, r.loss) for r in runs if r.loss and not r.is_excluded]
    began = time.perf_counter()
    law = fit_law(points, "chinchilla")
    print(
        f"\n{len(points)} points: E {law.e:.3f}, alpha {law.alpha:.3f}, beta {law.beta:.3f}, "
        f"with intervals in {time.perf_counter() - began:.1f} s"
    )
    print("| fitted up to | auto | tied | chinchilla |")
    for most in (1e19, 3e19, 1e20):
        small = [p for p in points if 6 * p.params * p.tokens <= most]
        large = [p for p in points if 6 * p.params * p.tokens >= 10 * most]
        forms = (fit_law(small, "auto"), fit_law(small, "tied"), fit_law(small, "chinchilla"))
        print(f"| {most:.0e} | {' | '.join(judged(one, large) for one in forms)} |")


def simulate(trials: int) -> None:
    print("\n| truth | runs | noise | covered at 10 times the compute | median half-width |")
    for (name, truth), (sizes, lengths, noise) in product(
        TRUTHS.items(), [(4, 3, 0.003), (6, 5, 0.003), (6, 5, 0.01)]
    ):
        grid = [*product(np.geomspace(3e7, 1e9, sizes), np.geomspace(2e9, 3e10, lengths))]
        draw, inside, widths = np.random.default_rng(0), [], []
        for _ in range(trials):
            law = fit_law([Observation(n, d, truth(n, d) * draw.normal(1, noise)) for n, d in grid])
            run, margin = truth(3e9, 1e11) * draw.normal(1, noise), law.margins(3e9, 1e11)[0]
            inside.append(abs(np.log(run / law.loss(3e9, 1e11))) < np.log(margin))
            widths.append(margin - 1)
        covered = f"{np.mean(inside):.0%} | {np.median(widths):.1%}"
        print(f"| {name} | {len(grid)} | {noise:.1%} | {covered} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", help="Epoch's chinchilla_epoch.csv")
    parser.add_argument("--trials", type=int, default=100, help="of each simulation")
    arguments = parser.parse_args()
    for exclude in ("dropped_by_epoch", None) if arguments.table else ():
        extrapolate(arguments.table, exclude)
    if arguments.trials:
        simulate(arguments.trials)


if __name__ == "__main__":
    main()
