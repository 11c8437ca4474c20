"""An engine's weights and Adam moments as whole, named fp32 tensors, however ZeRO splits them.

DeepSpeed's own checkpoints are pickles, tied to one layout, so we go around them. Every rank
must make the same calls in the same order: under ZeRO, a read is a collective.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from seatrial.core.spec import Record
from seatrial.worker.engine import Engine, import_deepspeed

Part = Literal["weight", "exp_avg", "exp_avg_sq"]
PARTS: tuple[Part, ...] = ("weight", "exp_avg", "exp_avg_sq")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Counters(Record):
    adam_steps: int
    """Fewer than the run's steps where fp16 skipped some."""
    loss_scaler: dict[str, int | float]


def tensors_of(engine: Engine, part: Part) -> Iterator[tuple[str, Tensor]]:
    utils = import_deepspeed().utils
    for name, weight in engine.model.named_parameters():
        if engine.zero == 0:
            tensor = weight if part == "weight" else engine.adam.state[weight][part]
        elif part == "weight":
            tensor = utils.safe_get_full_fp32_param(weight)
        else:
            tensor = utils.safe_get_full_optimizer_state(weight, part)
        yield name, tensor.detach().cpu()


def counters_of(engine: Engine) -> Counters:
    scaler = _dynamic_scaler(engine)
    return Counters(
        adam_steps=max((int(state["step"]) for state in engine.adam.state.values()), default=0),
        loss_scaler={name: getattr(scaler, name) for name in _SCALER_FIELDS} if scaler else {},
    )


@torch.no_grad()
def restore(engine: Engine, counters: Counters, read: Callable[[str, Part], Tensor]) -> None:
    start_adam(engine, counters.adam_steps)
    for name, weight in engine.model.named_parameters():
        for part in PARTS:
            _assign(engine, weight, part, read(name, part))
    optimizer = engine.deepspeed.optimizer
    # The model's own weights are copies of the fp32 ones that were just set.
    if engine.zero == 3:
        for group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(group)
        optimizer._partition_all_parameters()
    elif engine.zero:
        optimizer.update_lp_params()
    if scaler := _dynamic_scaler(engine):
        vars(scaler).update(counters.loss_scaler)


def _assign(engine: Engine, weight: Any, part: Part, value: Tensor) -> None:
    if engine.zero == 0:
        (weight if part == "weight" else engine.adam.state[weight][part]).copy_(value)
        return
    moment = None if part == "weight" else part
    if engine.zero < 3:
        weight.set_full_hp_param(value, moment)
        return
    # `safe_set_full_*` fails on a tensor whose size the ranks do not divide.
    size = weight.ds_tensor.numel()
    mine = value.flatten()[dist.get_rank(weight.ds_process_group) * size :][:size]
    engine.deepspeed.optimizer.set_local_hp_param(
        F.pad(mine, (0, size - len(mine))), weight, moment
    )


def start_adam(engine: Engine, steps: int) -> None:
    """Adam makes its state on its first step, and ZeRO would link only its first group."""
    optimizer = engine.deepspeed.optimizer
    if engine.zero == 3:
        owned = optimizer.fp32_partitioned_groups_flat
    else:
        owned = [weight for group in engine.adam.param_groups for weight in group["params"]]
    for weight in owned:
        engine.adam.state[weight] = {
            "step": torch.tensor(float(steps), device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    if engine.zero in (1, 2):
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def _dynamic_scaler(engine: Engine) -> Any:
    scaler = getattr(engine.deepspeed.optimizer, "loss_scaler", None)
    return scaler if scaler is not None and scaler.dynamic else None
