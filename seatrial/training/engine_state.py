"""An engine's weights and Adam moments as pieces of named fp32 tensors, however they are split.

DeepSpeed's own checkpoints are pickles, tied to one layout, so we go around them. A rank reads and
writes only the pieces that its optimizer holds.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from seatrial.checkpoint.manifest import COPY, Counters
from seatrial.checkpoint.parts import SPARE, Checkpoint
from seatrial.distributed.collectives import gather_in_place
from seatrial.distributed.pieces import Piece, exchange
from seatrial.model.huggingface import open_weights
from seatrial.model.parameters import LocalParameter, bias_names, initial_weight, tensor_sizes
from seatrial.training.engine import Engine

Part = Literal["weight", "exp_avg", "exp_avg_sq"]
PARTS: tuple[Part, ...] = ("weight", "exp_avg", "exp_avg_sq")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def share_of(engine: Engine, part: Part) -> dict[Piece, Tensor]:
    """Views of this rank's share, such that each number is on one rank alone."""
    return {
        piece: view
        for local, piece, view in _views(engine, part)
        if not (local.is_copy or _is_spare(engine, local))
    }


def to_export(engine: Engine) -> dict[Piece, Tensor]:
    biases = _bias_views(engine) if engine.rank.index == 0 else {}
    return share_of(engine, "weight") | biases


def snapshot(engine: Engine) -> Iterator[tuple[Piece, Tensor]]:
    return ((piece, view.to("cpu", copy=True)) for piece, view in _saved(engine).items())


def counters_of(engine: Engine) -> Counters:
    scaler, bias = _dynamic_scaler(engine), engine.model.routing.bias
    return Counters(
        adam_steps=max(int(state["step"]) for state in engine.adam.state.values()),
        loss_scaler={name: getattr(scaler, name) for name in _SCALER_FIELDS} if scaler else {},
        router_bias=None if bias is None else bias.tolist(),
    )


def initialise(engine: Engine) -> None:
    job = engine.job
    _start_adam(engine, steps=0)
    engine.model.routing.start_bias(job.shape, engine.rank.device)
    views = {piece: view for _, piece, view in _views(engine, "weight")}
    if job.start:
        with open_weights(job.start, job.shape) as read:
            views |= _bias_views(engine)
            _load(engine, ["weight"], views, ((piece, read(piece)) for piece in views))
    else:
        _load(engine, ["weight"], views, _drawn(engine, [*views]))


@torch.no_grad()
def forget_moments(engine: Engine, steps: int = 0) -> None:
    """Zeroes Adam's moments in place, since ZeRO holds views of them."""
    for moments in engine.adam.state.values():
        for name, tensor in moments.items():
            tensor.fill_(steps if name == "step" else 0)


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    counters, shape = checkpoint.manifest.counters, engine.job.shape
    _start_adam(engine, counters.adam_steps)
    views, tensors = _saved(engine), [*tensor_sizes(shape), f"embed.weight{COPY}"]
    names = [f"{part}/{name}" for name in tensors for part in PARTS]
    _load(engine, PARTS, views, checkpoint.read([*views], names))
    bias = engine.model.routing.start_bias(shape, engine.rank.device)
    if counters.router_bias:
        bias.copy_(torch.tensor(counters.router_bias))
    if scaler := _dynamic_scaler(engine):
        vars(scaler).update(counters.loss_scaler)


def working_weights(engine: Engine) -> list[list[Tensor]]:
    """What the passes multiply by: the dense weights, then the experts'."""
    groups: list[list[Tensor]] = [[], []]
    optimizer = engine.deepspeed.optimizer
    if engine.zero == 3:
        groups[0] += optimizer.fp16_partitioned_groups_flat
    elif engine.zero:
        for flat, group in zip(optimizer.bit16_groups_flat, engine.adam.param_groups, strict=True):
            groups[group["moe"]].append(flat)
    for local in () if engine.zero else engine.local_parameters:
        groups[local.is_expert].append(local.parameter)
    return groups


def optimizer_state(engine: Engine) -> list[list[Tensor]]:
    """Adam's moments, and under ZeRO its master weights. Without ZeRO, the experts' are apart."""
    experts = {id(local.parameter) for local in engine.local_parameters if local.is_expert}
    groups: list[list[Tensor]] = [[], []]
    for weight, moments in engine.adam.state.items():
        own = [moments["exp_avg"], moments["exp_avg_sq"], *[weight] * bool(engine.zero)]
        groups[id(weight) in experts] += own
    return groups


def _drawn(engine: Engine, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
    """The ranks draw different tensors at once, each whole, so that it is one in every layout."""
    job, rank, sizes = engine.job, engine.rank, tensor_sizes(engine.job.shape)
    # By size, so that those of one turn take equally long.
    names = sorted(sizes, key=lambda name: torch.Size(sizes[name]).numel())
    held = [Piece.whole(name, sizes[name]) for name in names[rank.index :: rank.world]]
    latest: dict[Piece, Tensor] = {}

    def read(whole: Piece, part: Piece) -> Tensor:
        if whole not in latest:
            latest.clear()
            latest[whole] = initial_weight(whole.name, sizes[whole.name], job.shape, job.seed)
        return latest[whole].view(whole.size)[part.within(whole)]

    turns = {name: number // rank.world for number, name in enumerate(names)}
    return exchange(rank, held, read, wanted, turns)


@torch.no_grad()
def _load(
    engine: Engine,
    parts: Sequence[Part],
    views: dict[Piece, Tensor],
    arriving: Iterable[tuple[Piece, Tensor]],
) -> None:
    for piece, tensor in arriving:
        views[piece].copy_(tensor)
        del tensor  # before the next arrives
    optimizer = engine.deepspeed.optimizer
    # The model's own weights are copies of the fp32 ones that were just set.
    if engine.zero == 3:
        for group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(group)
        optimizer._partition_all_parameters()
    elif engine.zero:
        masters, groups = optimizer.single_partition_of_fp32_groups, optimizer.real_dp_process_group
        for whole, own, group in zip(optimizer.bit16_groups_flat, masters, groups, strict=True):
            gather_in_place(whole.detach(), own.detach(), group)
    for turn, local in enumerate(() if engine.zero else engine.local_parameters):
        replicas = engine.mesh.replicas_of(local.is_expert)
        for part in parts if replicas.size > 1 else ():
            whole = _unpartitioned(engine, local, part)
            dist.broadcast(whole, group=replicas.group, group_src=turn % replicas.size)


def _saved(engine: Engine) -> dict[Piece, Tensor]:
    views = {}
    for part in PARTS:
        for local, piece, view in _views(engine, part):
            name = f"{part}/{piece.name}{COPY * local.is_copy}{SPARE * _is_spare(engine, local)}"
            views[piece._replace(name=name)] = view
    return views


def _is_spare(engine: Engine, local: LocalParameter) -> bool:
    return local.shard is None and engine.mesh.split.tensor.index > 0


def _views(engine: Engine, part: Part) -> Iterator[tuple[LocalParameter, Piece, Tensor]]:
    for turn, local in enumerate(engine.local_parameters):
        if fragment := _fragment(engine, local, turn, part):
            for piece, view in local.pieces(fragment[0].detach(), fragment[1]):
                yield local, piece, view


def _fragment(
    engine: Engine, local: LocalParameter, turn: int, part: Part
) -> tuple[Tensor, int] | None:
    """This rank's run of a parameter's elements, and where it starts."""
    weight: Any = local.parameter
    moment, replicas = None if part == "weight" else part, engine.mesh.replicas_of(local.is_expert)
    if engine.zero == 3:
        flat, _ = engine.deepspeed.optimizer._get_fp32_opt_state_partition(weight, False, moment)
        return flat, replicas.index * len(flat)
    if engine.zero:
        mapping = weight._hp_mapping
        return mapping and (mapping.get_hp_fragment(moment), mapping.lp_fragment_address.start)
    is_mine = turn % replicas.size == replicas.index  # without ZeRO, replicas take turns
    return (_unpartitioned(engine, local, part).view(-1), 0) if is_mine else None


def _unpartitioned(engine: Engine, local: LocalParameter, part: Part) -> Tensor:
    weight = local.parameter
    return weight.detach() if part == "weight" else engine.adam.state[weight][part]


def _bias_views(engine: Engine) -> dict[Piece, Tensor]:
    shape, bias = engine.job.shape, engine.model.routing.bias
    names = bias_names(shape).items()
    return (
        {}
        if bias is None
        else {Piece.whole(n, bias[at].shape): bias[at, :, None] for n, at in names}
    )


def _start_adam(engine: Engine, steps: int) -> None:
    """Adam would make its state on its first step, and ZeRO would link to it only then."""
    if engine.adam.state:
        forget_moments(engine, steps)
        return
    optimizer = engine.deepspeed.optimizer
    if engine.zero == 3:
        owned = optimizer.fp32_partitioned_groups_flat
    else:
        owned = [weight for group in engine.adam.param_groups for weight in group["params"]]
    is_fused = engine.adam.defaults.get("fused")
    for weight in owned:
        engine.adam.state[weight] = {
            "step": torch.tensor(float(steps), device=weight.device if is_fused else "cpu"),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    if engine.zero in (1, 2):
        optimizer._lazy_init_hp_params_optimizer_state()


def _dynamic_scaler(engine: Engine) -> Any:
    scaler = getattr(engine.deepspeed.optimizer, "loss_scaler", None)
    return scaler if scaler is not None and scaler.dynamic else None
