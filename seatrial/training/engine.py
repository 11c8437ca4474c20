"""One rank's DeepSpeed engine: a training step and a validation pass, in any layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from seatrial.backends.kernels.plain import DTYPES, clip_by
from seatrial.core.events import Trouble
from seatrial.distributed.mesh import mesh_of
from seatrial.distributed.rank import Rank
from seatrial.model.decoder import Illustrated, Targets
from seatrial.model.parameters import LocalParameter, local_parameters
from seatrial.training.compiling import can_compile, compile_model
from seatrial.training.data_loader import ExampleBatch, document_starts
from seatrial.training.engine_setup import build_model, import_deepspeed, start_engine
from seatrial.training.job import TrainJob
from seatrial.training.kernels import choose_kernels, need_of
from seatrial.training.picture_loader import PictureBatch
from seatrial.training.records import SPAN_PREFIX

Batch = Tensor | ExampleBatch | PictureBatch
Judge = Callable[[float], Trouble | None]
"""Hears the global batch's loss before the update, and may object to it."""


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    """This rank's share: the sum over all ranks is the global batch's mean loss."""
    grad_norm: float
    """Over the whole model and batch, before clipping."""
    loss_scale: float
    applied: bool
    overflowed: bool
    """fp16's loss scale was too large, which is no fault."""
    objection: Trouble | None


class Engine:
    def __init__(self, job: TrainJob, rank: Rank) -> None:
        self.job, self.rank, self.mesh = job, rank, mesh_of(job.layout, job.shape, job.seq_len)
        self.zero = job.layout.zero_stage(job.precision)
        self.compiled = job.compile and can_compile(rank)
        need = need_of(job, self.mesh.split, self.compiled)
        kernels, self.kernel_names = choose_kernels(job, rank, need)
        self.model = build_model(job, self.mesh, rank.device, kernels)
        self.local_parameters = list(local_parameters(self.model))
        if self.compiled:
            compile_model(self.model, job, rank.device)
        self.deepspeed, self.adam = start_engine(self.model, job, self.mesh, rank.device)
        # DeepSpeed cannot be told to drop an update, so we stand between it and its optimizer.
        self._model_step, self._adam_step = self.deepspeed._take_model_step, self.adam.step
        self.deepspeed._take_model_step = record_function(f"{SPAN_PREFIX}optimizer")(
            self._judged_model_step
        )
        self.adam.step = self._adam_step_if_sound  # type: ignore[method-assign, assignment]
        self.before_update: list[Callable[[], None]] = []
        self.after_update: list[Callable[[], None]] = []
        self._judge: Judge | None = None
        self._objection: Trouble | None = None
        self._losses: list[Tensor] = []
        self._grad_norm = math.inf

    def step(self, windows: Batch, lr: float, judge: Judge | None = None) -> Outcome:
        """`windows` are this rank's part of the batch."""
        # A step that ZeRO refuses never reaches the optimizer, and so has no norm.
        self._judge, self._objection, self._losses, self._grad_norm = judge, None, [], math.inf
        for group in self.adam.param_groups:
            group["lr"] = lr
        micro_batches = [self._cut(part) for part in windows.split(self.job.micro_batch)]
        is_scaled = self.job.precision == "fp16"
        scale = float(self.deepspeed.optimizer.loss_scale) if is_scaled else 1.0
        self.model.routing.gradient_scale = scale / len(windows)
        if self.job.layout.pp > 1:
            loss = self.deepspeed.train_batch(iter(micro_batches))
        else:
            for pair in micro_batches:
                self._accumulate(*pair)
            loss = torch.stack(self._losses).mean()
        return Outcome(
            loss=loss.float() / self.rank.world,
            grad_norm=self._grad_norm,
            loss_scale=scale,
            applied=math.isfinite(self._grad_norm) and not self._objection,
            overflowed=not self.deepspeed.was_step_applied() and scale > 1,
            objection=self._objection,
        )

    @torch.no_grad()
    def summed_loss(self, windows: Batch) -> float:
        """This rank's share of the windows' summed losses. All ranks must call it equally often."""
        split = self.mesh.split
        x, targets = self._cut(windows)
        # DeepSpeed's `eval_batch` wants whole micro-batches, and equally many on each rank.
        if not split.is_first:
            assert isinstance(x, Tensor)
            x = x.new_empty((*x.shape, self.job.shape.hidden), dtype=DTYPES[self.job.precision])
            dist.recv(x, group=split.stage.group, group_src=split.stage.index - 1)
        self.model.eval()
        with torch.compiler.set_stance("force_eager" if self.compiled else "default"):
            output = (self.deepspeed if self.zero == 3 else self.model)(x, targets)
        self.model.train()
        if not split.is_last:
            dist.send(output.contiguous(), group=split.stage.group, group_dst=split.stage.index + 1)
            return 0.0
        return output.item() * len(windows) / (split.tensor.size * split.sequence.size)

    def close(self) -> None:
        self.deepspeed.destroy()
        # It keeps these in globals, where the worker's next job would find them.
        groups = import_deepspeed().utils.groups
        groups.mpu = None
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()

    def _cut(self, windows: Batch) -> tuple[Tensor | Illustrated, Targets]:
        """This sequence rank's inputs and targets. The passes must run in the order of the cuts."""
        if not isinstance(windows, Tensor):
            return windows.cut(self.rank.device)
        if self.job.document_end is not None:
            self.model.documents.append(document_starts(windows, self.job.document_end))
        spans = self.mesh.split.spans(windows.shape[1] - 1)
        own = [
            windows[:, one.start : one.stop + 1].to(self.rank.device, non_blocking=True)
            for one in spans
        ]
        return torch.cat([one[:, :-1] for one in own], 1), torch.cat([one[:, 1:] for one in own], 1)

    def _accumulate(self, tokens: Tensor | Illustrated, targets: Targets) -> None:
        loss = self.deepspeed(tokens, targets)
        self._losses.append(loss.detach())
        self.deepspeed.backward(loss)  # it divides by the accumulation steps
        self.deepspeed.step()

    def _judged_model_step(self, *arguments: object) -> None:
        if self._judge:
            stages = self.job.layout.pp
            losses = self.deepspeed.fwd_outputs if stages > 1 else self._losses
            mine = torch.stack(losses).float().mean().item() if self.mesh.split.is_last else 0.0
            self._objection = self._judge(self.rank.total([mine * stages / self.rank.world])[0])
        for action in self.before_update:
            action()
        self._model_step(*arguments)
        for action in self.after_update:
            action()

    def _adam_step_if_sound(self) -> None:
        """ZeRO calls this for each group of weights. In bf16 it lets a NaN through."""
        self._grad_norm = float(
            self.deepspeed.optimizer._global_grad_norm if self.zero else self._clip()
        )
        if math.isfinite(self._grad_norm) and not self._objection:
            self._adam_step()

    def _clip(self) -> Tensor:
        """Without ZeRO, DeepSpeed's norm misses a later stage's weights, and is thrown away."""
        counted = [local.parameter.grad for local in self.local_parameters if self._counts(local)]
        nothing = torch.zeros((), device=self.rank.device)
        square = _norm_of(counted) ** 2 if counted else nothing  # type: ignore[arg-type]
        if self.rank.world > 1:
            dist.all_reduce(square)
        norm = square.sqrt()
        clip_by(self.adam, ((norm + 1e-6) / self.job.optimizer.clip).clamp(min=1.0))
        return norm

    def _counts(self, local: LocalParameter) -> bool:
        """Of the ranks that hold the same numbers, the first counts them."""
        is_own = local.shard is not None or self.mesh.split.tensor.index == 0
        return is_own and self.mesh.replicas_of(local.is_expert).index == 0 and not local.is_copy


def _norm_of(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # it would sum each on one thread, and lose 0.1% of a large one
        gradients = [torch.linalg.vector_norm(one, dim=-1) for one in gradients]
    return torch.nn.utils.get_total_norm(gradients, foreach=True)
