"""Looks for silent corruption in any layout: state that changes by itself, and wrong arithmetic.

Only the update may change weights and optimizer state, so their checksums just after one update
must be those just before the next. Arithmetic is tested on fixed inputs: a device must give the
bits that it gave at first, and what the other devices give.
"""

import math

import torch
from torch import Tensor

from seatrial.backends.kernels import plain
from seatrial.distributed.mesh import replica_groups
from seatrial.health import corruption
from seatrial.health.corruption import Findings, checksums
from seatrial.training import engine_state
from seatrial.training.engine import Engine

# What a check costs, as FLOPs of training, by whether the device is a CPU. Timing it instead would
# make the device wait, and the ranks disagree.
_FLOPS_A_BYTE = {True: 8, False: 160}
_FLOPS_OF_LAUNCHING = {True: 2e8, False: 8e11}
_HOST_OVER_DEVICE = 50
_WIDEST, _MOST_REPEATS = 2048, 16
# Of the logarithms of the results' sizes. Rounding averages out of those.
_TOLERANCE = {True: 1e-4, False: 1e-2}


class ArithmeticTest:
    """Matmuls in the three forms of a training pass, the other kernels, and an update."""

    def __init__(self, engine: Engine) -> None:
        job, self._kernels, self._device = engine.job, engine.model.kernels, engine.rank.device
        self._head_size = size = job.shape.head_size
        unit = math.lcm(size, 32)  # what every kernel's alignment divides
        width = max(1, min(job.shape.hidden, _WIDEST) // unit) * unit
        halves = [width // 2] * 2
        self._groups = plain.Groups(torch.tensor(halves, device=self._device), halves)
        self._has_experts = bool(job.shape.experts)
        self.flops = 12 * width**3 + _FLOPS_OF_LAUNCHING[self._device.type == "cpu"]
        drawn = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0))
        drawn[1] /= math.sqrt(width)
        self._x, self._weight = drawn.to(self._device, plain.DTYPES[job.precision])
        self._first, *again = (self._bits(self._results()) for _ in range(4))
        # A kernel that adds in no fixed order is held only to the other devices.
        self._is_steady = (torch.stack(again) == self._first).all(0)

    def run(self, repeats: int) -> tuple[Tensor, Tensor]:
        """Whether any bit differed from the first time's, and the last results' size."""
        changes = []
        for _ in range(repeats):
            results = self._results()
            changes.append((self._bits(results) != self._first) & self._is_steady)
        sizes = torch.stack([one.abs().mean(dtype=torch.float32) for one in results])
        return torch.stack(changes).any(), sizes.log().sum()

    @torch.no_grad()
    def _results(self) -> list[Tensor]:
        kernels, x, weight = self._kernels, self._x, self._weight
        y = kernels.linear(x, weight)
        heads = y.view(1, len(y), -1, self._head_size)
        trained = torch.nn.Parameter(weight.to(torch.float32, copy=True))
        trained.grad = x.float().clone()
        kernels.optimizer([{"params": [trained]}], lr=0.1, betas=(0.9, 0.95)).step()
        results = [
            kernels.linear(y, weight.T),
            kernels.linear(y.T, x.T),
            kernels.attention(heads, heads, x.view_as(heads)),
            plain.swiglu(plain.norm(y, x[0], 1e-5)).float().softmax(-1).square(),
            trained,
        ]
        if kernels.fp8:
            results.append(kernels.fp8(x, weight))
        if self._has_experts:
            results.append(kernels.grouped_matmul(x, weight.unflatten(0, (2, -1)), self._groups))
        return results

    def _bits(self, results: list[Tensor]) -> Tensor:
        return checksums([[one.contiguous()] for one in results], self._device)


class CorruptionWatch:
    """Every rank makes the same calls. It reads the device only through the step's one row."""

    def __init__(self, engine: Engine, every: int, share: float) -> None:
        self._engine, self._every, job = engine, every, engine.job
        self._test = ArithmeticTest(engine)
        is_host, layout = engine.rank.device.type == "cpu", job.layout
        budget = (
            share / 2 * job.tokens_per_step * job.shape.flops_per_token(job.seq_len) / job.ranks
        )
        self._test_every = math.ceil(self._test.flops / budget)
        self._repeats = max(1, min(_MOST_REPEATS, int(budget / self._test.flops)))
        holders = job.ranks if engine.zero else layout.tp * layout.pp
        state_bytes = job.shape.params * (12 if engine.zero else 8) / holders
        state_bytes *= _HOST_OVER_DEVICE if layout.offload and not is_host else 1
        self.state_every = every * math.ceil(
            2 * state_bytes * _FLOPS_A_BYTE[is_host] / budget / every
        )
        self._step = 0
        self._sealed = self._sums = self._nothing = torch.zeros(0, device=engine.rank.device)
        self._has_changed = self._nothing.any()
        engine.before_update.append(self._verify)
        engine.after_update.append(lambda: self.seal(self._step))

    def seal(self, step: int) -> None:
        """After that step's update, or after loading it."""
        is_due = (step + 1) % self._every == 0
        self._sealed = (
            self._checksums((step + 1) % self.state_every == 0) if is_due else self._nothing
        )

    def begin(self, step: int) -> None:
        self._step = step

    def watched(self) -> list[Tensor]:
        """What it checks at every step."""
        groups = engine_state.working_weights(self._engine)
        groups += engine_state.optimizer_state(self._engine) * (self.state_every == 1)
        return [tensor for group in groups for tensor in group if tensor.numel()]

    def row(self) -> Tensor:
        """This rank's findings of the step."""
        return self._row((self._step - 1) % self._test_every == 0)

    def judge(self, table: Tensor) -> None:
        """Raises, given every rank's row on the host."""
        job = self._engine.job
        rows = [Findings(row[0], row[1], row[2], row[3:]) for row in table.tolist()]
        replicas = [*replica_groups(job.layout)] * (self._engine.zero < 3)
        corruption.judge(
            rows,
            [[range(job.ranks)], *replicas * 2],
            _TOLERANCE[job.precision == "fp32"],
            self._step,
        )

    def check_now(self) -> None:
        """Between steps, before anything is kept."""
        self._verify()
        self._sums = self._checksums(with_state=not self._engine.zero)
        rank, row = self._engine.rank, self._row(is_tested=True)
        table = row.new_zeros(rank.world, len(row))
        table[rank.index] = row
        self.judge(rank.summed(table).cpu())

    def _verify(self) -> None:
        sealed = self._sealed
        sums = self._checksums(with_state=len(sealed) > 2) if len(sealed) else sealed
        self._has_changed, self._sums = (sums != sealed).any(), sums[:2]

    def _checksums(self, with_state: bool) -> Tensor:
        groups = engine_state.working_weights(self._engine)
        groups += engine_state.optimizer_state(self._engine) if with_state else []
        return checksums(groups, self._engine.rank.device)

    def _row(self, is_tested: bool) -> Tensor:
        untested = (self._nothing.any(), self._nothing.sum())
        found = (self._has_changed, *(self._test.run(self._repeats) if is_tested else untested))
        bias = self._engine.model.routing.bias  # every rank has all the routers'
        alike = checksums([[] if bias is None else [bias]], self._engine.rank.device)
        return torch.cat([torch.stack([one.float() for one in found]), alike, self._sums])
