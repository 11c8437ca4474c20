"""The decoder on a DeepSpeed engine. With `state.py`, the one place that works around DeepSpeed."""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from seatrial.core.jobs import TrainJob
from seatrial.model.decoder import Decoder
from seatrial.model.weights import initial_weight
from seatrial.worker.rank import Rank

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Outcome:
    loss: float
    """The mean over this rank's part of the batch."""
    grad_norm: float
    """Over the whole model and batch, before clipping."""
    skipped: bool


class Engine:
    def __init__(self, job: TrainJob, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self.zero = job.layout.zero_stage(job.precision)
        self.model = _initial_model(job, rank.device)
        self.adam = _adamw(self.model, job)
        self._grad_norm = torch.zeros(())
        if self.zero == 0:
            self.adam.register_step_pre_hook(self._clip)
        self.deepspeed, *_ = import_deepspeed().initialize(
            model=self.model, optimizer=self.adam, config=deepspeed_config(job)
        )

    def step(self, windows: Tensor, lr: float) -> Outcome:
        for group in self.adam.param_groups:
            group["lr"] = lr
        losses = []
        for micro_batch in windows.to(self._rank.device).split(self._job.micro_batch):
            loss = self.deepspeed(micro_batch[:, :-1], micro_batch[:, 1:])
            self.deepspeed.backward(loss)  # it divides by the accumulation steps
            self.deepspeed.step()
            losses.append(loss.detach())
        norm = self.deepspeed.get_global_grad_norm() if self.zero else self._grad_norm
        applied = self.deepspeed.was_step_applied()
        # A step that ZeRO refuses leaves the last step's norm, or none.
        grad_norm = float(norm) if applied else float("inf")
        skipped = not applied and self._job.precision == "fp16"
        return Outcome(torch.stack(losses).mean().item(), grad_norm, skipped)

    @torch.no_grad()
    def loss_on(self, windows: Tensor) -> float:
        """The mean loss, with no training. Under ZeRO-3 all ranks must call it equally often."""
        windows = windows.to(self._rank.device)
        self.deepspeed.eval()
        loss = self.deepspeed(windows[:, :-1], windows[:, 1:]).item()
        self.deepspeed.train()
        return loss

    def close(self) -> None:
        self.deepspeed.destroy()

    def _clip(self, *_: object) -> None:
        # Without ZeRO, DeepSpeed clips but throws the norm away.
        self._grad_norm = nn.utils.clip_grad_norm_(
            self.model.parameters(), self._job.optimizer.clip, foreach=True
        )


def import_deepspeed() -> ModuleType:
    # It imports these if it can, for features that we do not use, at a cost of seconds a rank.
    hidden = [name for name in ("mlflow", "transformers") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import deepspeed
    finally:
        for name in hidden:
            del sys.modules[name]
    # Else it compiles this op for a minute, and a killed build leaves a lock that hangs the next.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def deepspeed_config(job: TrainJob) -> dict[str, Any]:
    """Always generated: DeepSpeed accepts a misspelt key, and clips at 1.0 unless told."""
    zero = job.layout.zero_stage(job.precision)
    return {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        "gradient_clipping": job.optimizer.clip if zero else 0.0,
        "zero_optimization": {
            "stage": zero,
            # The default bucket is 500M elements, allocated whatever the model's size.
            "reduce_bucket_size": min(job.shape.params, 2**27),
        },
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "timers": {"throughput": {"enabled": False}},
    }


def _initial_model(job: TrainJob, device: torch.device) -> Decoder:
    with torch.device("meta"):
        model = Decoder(job.shape)
    weights = {
        name: initial_weight(name, weight.shape, job.shape, job.seed).to(device)
        for name, weight in model.named_parameters()
    }
    model.load_state_dict(weights, assign=True)
    if job.compile:
        for block in model.blocks:
            block.compile(dynamic=False)
    return model


def _adamw(model: nn.Module, job: TrainJob) -> torch.optim.AdamW:
    # torch's own, because an AdamW named in DeepSpeed's config compiles another op.
    spec = job.optimizer
    groups: list[dict[str, Any]] = [
        {
            "params": [p for p in model.parameters() if p.ndim > 1],
            "weight_decay": spec.weight_decay,
        },
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=job.lr, betas=(spec.beta1, spec.beta2), fused=True)
