"""loss = E + A / N^alpha + B / D^beta, for many sets of constants and many runs at once."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from seatrial.stages.scaling.solver import Floats

Form = Literal["chinchilla", "tied", "repeated"]

UNKNOWNS: dict[Form, int] = {"tied": 4, "chinchilla": 5, "repeated": 6}
LOG_E, ALPHA, BETA = 0, 3, 4
"""Columns of the constants: log E, log A, log B, alpha, beta, and the logs of the two decays."""
_ONE_LINE = 0.995


@dataclass(frozen=True)
class Sizes:
    """Natural logarithms, one a run."""

    params: Floats
    tokens: Floats
    unique: Floats

    @classmethod
    def of(cls, params: object, tokens: object, unique: object = None) -> "Sizes":
        n, d = (np.log(np.atleast_1d(np.asarray(one, float))) for one in (params, tokens))
        return cls(n, d, np.fmin(d, np.log(np.asarray(unique, float))))

    def __getitem__(self, rows: np.ndarray) -> "Sizes":
        return Sizes(self.params[rows], self.tokens[rows], self.unique[rows])

    def beyond(self, known: "Sizes") -> Floats:
        """How far each lies outside the known runs: in compute, size or length."""
        pairs = [(getattr(self, x), getattr(known, x)) for x in ("compute", "params", "tokens")]
        gaps = [np.maximum(own - other.max(), other.min() - own) for own, other in pairs]
        return np.max(gaps, axis=0).clip(0)

    @property
    def is_one_line(self) -> bool:
        """Size and length rise together, so that their effects cannot be told apart."""
        return bool(np.corrcoef(self.params, self.tokens)[0, 1] > _ONE_LINE)

    def off_line(self, known: "Sizes") -> Floats:
        """How far each lies from the known runs' line, if they have one."""
        if not known.is_one_line:
            return np.zeros_like(self.params)
        return np.abs(
            self.tokens - np.polyval(np.polyfit(known.params, known.tokens, 1), self.params)
        )

    @property
    def compute(self) -> Floats:
        return self.params + self.tokens


def log_losses(form: Form, constants: Floats, sizes: Sizes) -> Floats:
    """A row for each row of constants, and a column for each run."""
    e, a, b, alpha, beta, data_decay, size_decay = constants.T[..., None]
    n, d = sizes.params, sizes.tokens
    if form == "repeated":
        # Muennighoff et al. 2023: repeats of the data are worth less and less, and so are the
        # parameters past the size that would suit one epoch of it.
        suited = np.minimum(n, np.maximum(0, (a - b + beta * sizes.unique) / alpha))
        n, d = _worth(n, suited, size_decay), _worth(d, sizes.unique, data_decay)
    return np.log(np.exp(e) + np.exp(a - alpha * n) + np.exp(b - beta * d))


def _worth(whole: Floats, fresh: Floats, log_decay: Floats) -> Floats:
    decay = np.exp(log_decay)
    return fresh + np.log1p(-decay * np.expm1(-np.expm1(whole - fresh) / decay))
