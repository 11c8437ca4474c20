"""The scaling law, loss = E + A / params^alpha + B / tokens^beta and its variants."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from seatrial.core.distributions import t_quantile
from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.stages.scaling.fitting import (
    ALPHA,
    BETA,
    Fit,
    Floats,
    Form,
    Sizes,
    backtest,
    fit_form,
    log_losses,
)

_FEWEST_POINTS = 4

MIN_POINTS = 5
MAX_FRESH_EPOCHS = 4
"""Up to here, repeated data is nearly as good as fresh (Muennighoff et al. 2023)."""
WILD = 0.1
"""A run that is this far from the law, and far outside the others' noise, has failed."""
_WILD_DEVIATIONS, _MOST_WILD, _MOST_BRIEF = 6, 0.1, 0.25
_RESAMPLES = 200
# More unknowns must earn their place, since a backtest is noisy too.
_CLEARLY_BETTER = 2 / 3
# In a ladder of nine runs, this is about what Akaike's criterion asks of one more unknown.
_CLOSER, _FEWEST_TO_COUPLE = 0.9, 8
UNTESTED_DRIFT = 0.02
"""Assumed where the runs are too few for a backtest."""

_TOKENS_A_PARAM = np.geomspace(1e5, 1e-2, 4000)


@dataclass(frozen=True)
class ExamLine:
    mean_loss: float
    mean_bits: float
    slope: float
    noise: float
    count: int
    spread: float
    """The sum of the losses' squared distances from their mean."""

    def predict(self, loss: float, loss_margin: float) -> tuple[float, float]:
        """With half of a 90% interval, given the same of the loss."""
        gap = loss - self.mean_loss
        own = self.noise * math.sqrt(1 + 1 / self.count + gap**2 / self.spread)
        margin = math.hypot(t_quantile(self.count - 2, 0.95) * own, self.slope * loss_margin)
        return self.mean_bits + self.slope * gap, margin


def exam_line(losses_and_bits: Sequence[tuple[float, float]]) -> ExamLine | None:
    if len({loss for loss, _ in losses_and_bits}) < _FEWEST_POINTS:
        return None
    losses, bits = np.array(losses_and_bits).T
    gaps, count = losses - losses.mean(), len(losses)
    slope = gaps @ bits / (gaps @ gaps)
    misses = bits - bits.mean() - slope * gaps
    noise = math.sqrt(misses @ misses / (count - 2))
    return ExamLine(
        float(losses.mean()), float(bits.mean()), float(slope), noise, count, float(gaps @ gaps)
    )


@dataclass(frozen=True)
class Observation:
    params: float
    tokens: float
    loss: float
    unique_tokens: float | None = None


@dataclass(frozen=True)
class Doubt:
    fit: Fit
    known: Sizes
    drift: float
    holdout_error: float | None
    displaced: Fit | None = None
    """The sum of two terms, where `auto` took the coupled form over it."""


@dataclass(frozen=True)
class Law:
    form: Form
    e: float
    a: float
    b: float
    alpha: float
    beta: float
    alpha_error: float
    """The standard error, were it not tied; huge where the points say nothing about it."""
    beta_error: float
    data_decay: float = 1.0
    size_decay: float = 1.0
    """These two are the `repeated` form's."""
    doubt: Doubt | None = field(default=None, compare=False)
    left_out: Mapping[int, Literal["brief", "wild"]] = field(default_factory=dict)
    """By place among the points."""
    exam: ExamLine | None = None
    coupling: float = 1.0
    """The `coupled` form's p, in a p-norm of the two terms."""

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float]) -> "Law":
        e, a, b, alpha, beta = (metrics[f"scaling/{x}"] for x in ("E", "A", "B", "alpha", "beta"))
        decays = [metrics.get(f"scaling/{x}_decay", 1.0) for x in ("data", "size")]
        form: Form = "repeated" if "scaling/data_decay" in metrics else "chinchilla"
        law = cls(form, e, a, b, alpha, beta, np.inf, np.inf, decays[0], decays[1])
        coupling = metrics.get("scaling/coupling")
        return replace(law, form="coupled", coupling=coupling) if coupling else law

    def loss(self, params: float, tokens: float, unique_tokens: float | None = None) -> float:
        return float(self.losses(params, tokens, unique_tokens)[0])

    def losses(self, params: object, tokens: object, unique_tokens: object = None) -> Floats:
        factors = [self.e, self.a, self.b, self.data_decay, self.size_decay, self.coupling]
        logs = np.log(np.maximum(factors, 1e-300))
        constants = np.r_[logs[:3], self.alpha, self.beta, logs[3:]][None]
        return np.exp(log_losses(self.form, constants, Sizes.of(params, tokens, unique_tokens))[0])

    def margins(self, params: object, tokens: object, unique_tokens: object = None) -> Floats:
        """A run's loss is within this factor of the law's, nine times in ten."""
        sizes = Sizes.of(params, tokens, unique_tokens)
        if not (doubt := self.doubt):
            return np.ones_like(sizes.params)
        predicted, variances = doubt.fit.predict(sizes)
        variances += (doubt.drift * sizes.beyond(doubt.known)) ** 2
        if doubt.displaced:
            # The same runs chose the form, so beyond them either is taken to be as likely.
            variances += (predicted - doubt.displaced.predict(sizes)[0]) ** 2 / 2
        # Off one line of runs, all of the reducible loss might belong to either term.
        reducible = 1 - self.e / self.losses(params, tokens, unique_tokens)
        variances += (reducible * max(self.alpha, self.beta) * sizes.off_line(doubt.known) / 3) ** 2
        return np.exp(t_quantile(max(1, doubt.fit.freedom), 0.95) * np.sqrt(variances))

    @property
    def unidentified(self) -> list[str]:
        """The exponents that are less than two standard errors from zero."""
        exponents = {"alpha": (self.alpha, self.alpha_error), "beta": (self.beta, self.beta_error)}
        return [name for name, (value, error) in exponents.items() if not value > 2 * error]


def why_unfittable(sizes_and_tokens: Sequence[tuple[float, float]]) -> str | None:
    if len({size for size, _ in sizes_and_tokens}) == 1:
        return tr("it has one model size, and a law needs at least two")
    if len({tokens for _, tokens in sizes_and_tokens}) == 1:
        return tr("it has one length of training, and a law needs at least two")
    if (count := len(set(sizes_and_tokens))) < MIN_POINTS:
        return ngettext(
            "it has {} point, and a law needs at least {}",
            "it has {} points, and a law needs at least {}",
            count,
            count,
            MIN_POINTS,
        )
    return None


def fit_law(points: Sequence[Observation], form: Form | Literal["auto"] = "auto") -> Law:
    if reason := why_unfittable([(point.params, point.tokens) for point in points]):
        raise BadInput("The sweep cannot be fitted: {}.", reason)
    sizes, losses = _arrays(points)
    epochs = np.exp(sizes.tokens - sizes.unique).max()
    if form == "repeated" and epochs < 1.01:
        raise BadInput(
            "scaling.form=repeated needs runs that read their data more than once, and a table "
            "needs the column unique_tokens. Add those, or set scaling.form=auto."
        )
    rivals: list[Form] = ["tied", "chinchilla"] if form == "auto" else [form]
    if form == "auto" and epochs > 1.01:
        rivals.insert(0 if epochs > MAX_FRESH_EPOCHS else 2, "repeated")
    # With fewer tokens than parameters, a run has hardly begun, and lies far above any law.
    is_brief = (sizes.tokens < sizes.params) & (form == "auto")
    is_brief &= is_brief.mean() <= _MOST_BRIEF and _can_do_without(is_brief, sizes)
    roomiest: Form = "chinchilla" if rivals[0] == "tied" else rivals[0]
    kept = _without_wild(roomiest, sizes, losses, ~is_brief)
    sizes, losses = sizes[kept], losses[kept]
    chosen = _best_extrapolator(rivals, sizes, losses)
    displaced = _outdone_by_coupling(chosen, sizes, losses) if form == "auto" else None
    chosen = "coupled" if displaced else chosen
    fit, tested = fit_form(chosen, sizes, losses, _RESAMPLES), backtest(chosen, sizes, losses)
    errors = (fit_form("chinchilla", sizes, losses) if chosen == "tied" else fit).errors
    e, a, b, _, _, data_decay, size_decay, coupling = np.exp(fit.constants[0]).tolist()
    drift, holdout_error = (tested.drift, tested.error) if tested else (UNTESTED_DRIFT, None)
    return Law(
        *(chosen, e, a, b),
        alpha=float(fit.constants[0, ALPHA]),
        beta=float(fit.constants[0, BETA]),
        alpha_error=float(errors[ALPHA]),
        beta_error=float(errors[BETA]),
        data_decay=data_decay,
        size_decay=size_decay,
        coupling=coupling,
        doubt=Doubt(fit, sizes, drift, holdout_error, displaced),
        left_out={n: "brief" if is_brief[n] else "wild" for n in np.flatnonzero(~kept).tolist()},
    )


def _arrays(points: Sequence[Observation]) -> tuple[Sizes, Floats]:
    *sizes, losses = zip(
        *((p.params, p.tokens, p.unique_tokens, p.loss) for p in points), strict=True
    )
    return Sizes.of(*sizes), np.log(losses)


def _can_do_without(rows: np.ndarray, sizes: Sizes) -> bool:
    return not why_unfittable([*zip(sizes.params[~rows], sizes.tokens[~rows], strict=True)])


def _without_wild(form: Form, sizes: Sizes, losses: Floats, kept: np.ndarray) -> np.ndarray:
    """Even a Huber fit is bent by failed runs that all lie at one edge."""
    fewest = (1 - _MOST_WILD) * kept.sum()
    while kept.sum() - 1 >= fewest:
        fit = fit_form(form, sizes[kept], losses[kept])
        is_far = np.abs(losses - fit.predict(sizes)[0]) > max(WILD, _WILD_DEVIATIONS * fit.noise)
        left = kept & ~is_far
        if not (fewest <= left.sum() < kept.sum() and _can_do_without(~left, sizes)):
            break
        kept = left
    return kept


def _best_extrapolator(rivals: Sequence[Form], sizes: Sizes, losses: Floats) -> Form:
    best = rivals[0]
    for rival in rivals[1:]:
        own, other = backtest(best, sizes, losses, rival), backtest(rival, sizes, losses, best)
        if own and other and other.error < _CLEARLY_BETTER * own.error:
            best = rival
    return best


def _outdone_by_coupling(form: Form, sizes: Sizes, losses: Floats) -> Fit | None:
    """The form's fit, if the coupled form lies clearly closer to the runs.

    A backtest cannot judge this: the interaction shows in the largest runs, which it holds out.
    """
    if form == "repeated" or len(losses) < _FEWEST_TO_COUPLE or sizes.is_one_line:
        return None
    own = fit_form(form, sizes, losses)
    return own if fit_form("coupled", sizes, losses).is_closer_than(own, _CLOSER) else None


@dataclass(frozen=True)
class Costs:
    """FLOPs a parameter and token: 6, and more where attention counts."""

    log_params: Floats
    rates: Floats

    @classmethod
    def of(cls, params: Floats, tokens: Floats, flops: Floats) -> "Costs":
        sizes, rows = np.unique(params, return_index=True)
        return cls(np.log(sizes), (flops / params / tokens)[rows])

    def curve(self, budget: float) -> tuple[Floats, Floats]:
        """Sizes, smallest first, and the tokens that the budget buys for each."""
        params = np.sqrt(budget / 6 / _TOKENS_A_PARAM)
        return params, budget / params / np.interp(np.log(params), self.log_params, self.rates)


def optima(
    doubt: Doubt, costs: Costs, budget: float, unique: float | None
) -> tuple[Floats, Floats]:
    """Parameters and tokens: under the fit, and then under each of its resamples."""
    (params, tokens), fit = costs.curve(budget), doubt.fit
    constants = np.r_[fit.constants, fit.draws]
    best = log_losses(fit.form, constants, Sizes.of(params, tokens, unique)).argmin(1)
    return params[best], tokens[best]


def forecast_of(
    law: Law, pilot: Observation | None, params: float, tokens: float, unique: float | None = None
) -> Findings:
    """The law's loss, scaled by how far the final recipe's pilot came from the law."""
    loss = swept = law.loss(params, tokens, unique)
    if pilot:
        loss *= pilot.loss / law.loss(pilot.params, pilot.tokens, pilot.unique_tokens)
    modelled = {"predicted_loss": loss, "uncorrected_loss": swept}
    factor = float(law.margins(params, tokens, unique)[0])
    if law.doubt:
        modelled |= {"predicted_loss_low": loss / factor, "predicted_loss_high": loss * factor}
    if law.exam:
        bits, margin = law.exam.predict(loss, loss * (factor - 1))
        for end, value in {"": bits, "_low": bits - margin, "_high": bits + margin}.items():
            modelled[f"predicted_bits_per_byte{end}"] = max(0.0, value)
    return Findings(modelled={f"scaling/{name}": value for name, value in modelled.items()})
