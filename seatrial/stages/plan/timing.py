"""A step's time, by part, on the slowest pipeline stage."""

import math
from collections import Counter
from collections.abc import Mapping

from seatrial.core.messages import tr
from seatrial.stages.plan.machine import Collective, Machine
from seatrial.stages.plan.workload import (
    Stage,
    Work,
    Workload,
    attention_core,
    head,
    last_matmul,
    layer_without_attention,
    vision,
)

Seconds = dict[str, float]

PARTS = (
    *(
        "matmuls",
        "attention",
        "memory_bound",
        "launches",
        "recomputation",
        "pipeline_bubble",
        "stragglers",
    ),
    *(f"{kind}_communication" for kind in ("tensor", "sequence", "expert", "pipeline", "data")),
)
# The backward pass has two products for each of the forward's. Flash attention repeats one more.
_WITH_BACKWARD, _FLASH_WITH_BACKWARD = 3.0, 3.5
# A collective beside computation is not free: it takes some of the device's cores and memory.
_COST_WHEN_HIDDEN = 0.25
# AdamW reads and writes the weight and two moments, and the gradient is read for its norm too.
_OPTIMIZER_BYTES, _ZERO_COPY_BYTES = 32, 20
_HOST_LINK_BYTES_PER_S = 12e9
# DeepSpeed's own Python, as so many kernel launches: a pass, and for each weight tensor.
_ENGINE_LAUNCHES = 80
_LAUNCHES_A_TENSOR = (2, 8, 8, 60)


def step_seconds(load: Workload, machine: Machine) -> Seconds:
    costs = _Costs(load, machine)
    passes = {stage: costs.micro_batch(stage) for stage in load.distinct_stages}
    totals = {stage: sum(parts.values()) for stage, parts in passes.items()}
    slowest = max(totals, key=totals.__getitem__)
    step = Counter(dict.fromkeys(PARTS, 0.0))
    step.update({part: seconds * load.micro_batches for part, seconds in passes[slowest].items()})
    # One micro-batch must pass through every other stage while the slowest fills and drains.
    alike = {stage.kind: seconds for stage, seconds in totals.items()}
    around = sum(alike[stage.kind] for stage in load.stages)
    step["pipeline_bubble"] = (around - totals[slowest]) / load.interleave  # type: ignore[assignment]
    step.update(max((costs.update(s, totals[s]) for s in totals), key=lambda u: sum(u.values())))
    return {**step, "stragglers": straggling(machine, load.layout.ranks) * sum(step.values())}


def straggling(machine: Machine, ranks: int) -> float:
    """Every step waits for the slowest device, and the slowest of more is slower."""
    return machine.efficiency.jitter * math.sqrt(2 * math.log(ranks))


class _Costs:
    def __init__(self, load: Workload, machine: Machine) -> None:
        self.load, self.machine, is_host = load, machine, machine.profile.is_host
        rest = layer_without_attention(load, is_host)
        core = attention_core(load, is_host)
        passes = _FLASH_WITH_BACKWARD if load.flash_attention else _WITH_BACKWARD
        self.layer = self._priced(rest * _WITH_BACKWARD + core * passes)
        # A model that reads pictures has one stage.
        seeing = _WITH_BACKWARD + (load.layout.recompute == "full")
        self.head = self._priced(head(load) * _WITH_BACKWARD + vision(load) * seeing)
        self.core_again = sum(self._priced(core).values())
        self.exchanges = self._exchanges(sum(self.layer.values()))
        again, self.selective_again = rest + core, self.core_again
        if load.stack == "fsdp":  # torch stops recomputing once it has every input that it needs
            again += last_matmul(load) * -1
            # Its selective recomputation keeps attention's output and every other matmul's.
            self.selective_again = sum(self._priced(rest).values()) / 2
        self.layer_again = sum(self._priced(again).values()) + sum(self.exchanges.values())

    def micro_batch(self, stage: Stage) -> Seconds:
        """The time of one micro-batch's forward and backward passes."""
        load, machine, layout = self.load, self.machine, self.load.layout
        parts = {part: seconds * stage.layers for part, seconds in self.layer.items()}
        if stage.is_last:
            parts = {part: seconds + self.head[part] for part, seconds in parts.items()}
        parts |= {part: 2 * seconds * stage.layers for part, seconds in self.exchanges.items()}
        selective = (stage.layers - stage.recomputed) * (load.usual_recompute == "selective")
        parts["recomputation"] = stage.recomputed * self.layer_again
        parts["recomputation"] += selective * self.selective_again
        # Each micro-batch's gradients are added to those before, in fp32.
        held = load.partition_of(stage) if load.zero > 1 else sum(load.params_of(stage))
        added = held * (8 + load.width * load.is_ours)
        if load.is_megatron:  # by the matmul that makes them
            added *= _COST_WHEN_HIDDEN
        parts["memory_bound"] += added / machine.bytes_per_s * (1 - 1 / max(1, load.micro_batches))
        if load.is_ours:
            hooks = self._tensors(stage) * _LAUNCHES_A_TENSOR[load.zero] * (load.zero > 1)
            parts["launches"] += (_ENGINE_LAUNCHES + hooks) * machine.launch_seconds
        size = load.tokens * load.shape.hidden * load.width
        if layout.tp > 1 and (ends := (stage.index == 0) + 2 * stage.is_last):
            parts["tensor_communication"] += ends * self._tensor_sum(size)
        if layout.pp > 1:
            sent = size if load.is_ours else size / layout.tp
            sends = 2 * load.interleave * machine.send_seconds(sent, layout.ranks)
            if layout.overlap and load.interleave > 1:  # another chunk computes meanwhile
                sends = _exposed(sends, sum(parts.values()))
            parts["pipeline_communication"] = sends
        return parts

    def update(self, stage: Stage, micro_batch_seconds: float) -> Seconds:
        """What a step costs besides its passes: the data ranks' collectives, and the optimizer."""
        load, machine, zero = self.load, self.machine, self.load.zero
        partition = load.partition_of(stage)
        moved = partition * (_OPTIMIZER_BYTES + _ZERO_COPY_BYTES * bool(zero))
        moved += (
            sum(load.params_of(stage)) * load.width * 4 * (load.is_ours and load.data_ranks > 1)
        )
        optimizer = moved / machine.bytes_per_s
        if load.layout.offload and not machine.profile.is_host:
            optimizer += (
                partition * (4 + load.width + _OPTIMIZER_BYTES / 4) / _HOST_LINK_BYTES_PER_S
            )
        launches = _ENGINE_LAUNCHES + self._tensors(stage) * _LAUNCHES_A_TENSOR[min(zero, 1)]
        return {
            "memory_bound": optimizer,
            "launches": launches * machine.launch_seconds * load.is_ours,
            "data_communication": self._data_seconds(stage, micro_batch_seconds),
        }

    def _data_seconds(self, stage: Stage, micro_batch_seconds: float) -> float:
        load, zero = self.load, self.load.zero
        # Weights that are gathered layer by layer pay a latency for each.
        by_layer = stage.layers + 1 if zero == 3 or load.stack == "fsdp" else 1
        pieces = self._tensors(stage) / 2 if load.is_ours and zero == 3 else by_layer
        gather = self._over_data_ranks("all_gather", stage, pieces)
        # DeepSpeed's ZeRO 1 and 2 reduce with an all-reduce, where a reduce-scatter would do.
        is_whole = zero == 0 or (load.is_ours and zero < 3)
        reduce = self._over_data_ranks("all_reduce", stage, 1) if is_whole else gather
        during = (2 * gather if zero == 3 else 0.0) + reduce
        after = gather if zero in (1, 2) else 0.0
        is_overlapped = load.stack == "fsdp" or load.layout.overlap
        if is_overlapped and not self.machine.profile.is_host:
            during = _exposed(during, micro_batch_seconds)
            if load.layout.overlap and not load.is_ours:  # behind the next forward pass
                after = _exposed(after, micro_batch_seconds / _WITH_BACKWARD)
        return during * (load.micro_batches if zero > 1 else 1) + after

    def _over_data_ranks(self, kind: Collective, stage: Stage, pieces: float) -> float:
        load, layout = self.load, self.load.layout
        dense, experts = load.params_of(stage)
        groups = [(dense, load.data_ranks, layout.tp)]
        if experts:
            groups.append((experts, load.expert_data_ranks, load.expert_tp * layout.ep))
        return pieces * sum(
            self.machine.collective_seconds(kind, params * load.width / pieces, ranks, stride)
            for params, ranks, stride in groups
        )

    def _exchanges(self, layer_seconds: float) -> Seconds:
        """A layer's collectives in one direction. The backward pass has as many again."""
        load, layout, shape, machine = self.load, self.load.layout, self.load.shape, self.machine
        size = load.tokens * load.width
        tensor = (2 - load.routed * load.whole_experts) * self._tensor_sum(size * shape.hidden)
        if layout.tp_overlap and not machine.profile.is_host:
            tensor = _exposed(tensor, layer_seconds / 4)
        elif load.is_megatron:  # the backward pass's half runs beside the weights' gradients
            tensor = (tensor + _exposed(tensor, layer_seconds / 4)) / 2
        heads = (
            shape.query_width,
            *[max(shape.kv_width, layout.sp * layout.tp * shape.head_size)] * 2,
        )
        sequence = sum(
            machine.collective_seconds("all_to_all", size * one / layout.tp, layout.sp, layout.tp)
            for one in (*heads, shape.query_width)
        )
        keys = 2 * heads[1] / layout.tp * size * layout.cp
        ring = machine.collective_seconds("all_gather", keys, layout.cp, layout.tp * layout.sp)
        # Other trainers attend to one rank's keys while the next arrive.
        sequence += ring if load.is_ours else _exposed(ring, self.core_again)
        routed = load.routed_tokens * load.width * shape.hidden * shape.top_k
        stride = layout.tp * layout.sequence_ranks if load.is_ours else load.expert_tp
        expert = (
            2 * load.routed * machine.collective_seconds("all_to_all", routed, layout.ep, stride)
        )
        return {
            "tensor_communication": tensor,
            "sequence_communication": sequence,
            "expert_communication": expert,
        }

    def _tensor_sum(self, size: float) -> float:
        return self.machine.collective_seconds("all_reduce", size, self.load.layout.tp, 1)

    def _tensors(self, stage: Stage) -> int:
        shape = self.load.shape
        return stage.layers * (12 if shape.is_pangu else 7 if shape.experts else 6) + 3

    def _priced(self, work: Work) -> Seconds:
        machine, efficiency = self.machine, self.machine.efficiency
        flops = work.matmul_flops + work.fp8_flops / (machine.fp8_gain * efficiency.fp8)
        flops += work.expert_flops * (1 / efficiency.experts - 1)
        # An accelerator fetches the next tile of a matmul while it multiplies.
        operands = work.matmul_bytes * (1 if machine.profile.is_host else _COST_WHEN_HIDDEN)
        return {
            "matmuls": flops / machine.matmul_flops,
            "attention": work.attention_flops / machine.attention_flops,
            "memory_bound": (operands + work.other_bytes) / machine.bytes_per_s,
            "launches": work.kernels * machine.launch_seconds,
        }


def _exposed(communication: float, computation: float) -> float:
    hidden = min(communication, computation)
    return communication - hidden + _COST_WHEN_HIDDEN * hidden


def bottleneck(parts: Mapping[str, float]) -> str:
    """The largest part that is not the model's own arithmetic, and what would shrink it."""
    total, useful = sum(parts.values()), parts["matmuls"] + parts["attention"]
    part = max(
        (name for name in parts if name not in ("matmuls", "attention")), key=parts.__getitem__
    )
    name, remedy = _REMEDIES[part]
    return tr(
        "Matmuls and attention take {:.0%} of a step. The largest loss is {}, at {:.0%}: {}.",
        useful / total,
        tr(name),
        parts[part] / total,
        remedy,
    )


_REMEDIES = {
    "memory_bound": (
        tr("memory-bound work"),
        tr("faster memory or a larger micro-batch would shrink it"),
    ),
    "launches": (
        tr("starting kernels"),
        tr("a larger micro-batch or train.compile would shrink it"),
    ),
    "recomputation": ("recomputation", tr("more memory a device would spare it")),
    "stragglers": (tr("waiting for the slowest device"), tr("it grows slowly with their number")),
    "pipeline_bubble": (tr("the pipeline's bubble"), tr("a larger global batch would shrink it")),
    "tensor_communication": (
        tr("tensor parallelism's all-reduce"),
        tr("it needs faster links in a node"),
    ),
    "sequence_communication": (
        tr("passing a sequence's keys between its ranks"),
        tr("it needs faster links"),
    ),
    "expert_communication": (
        tr("the experts' all-to-all"),
        tr("it needs faster links between nodes"),
    ),
    "pipeline_communication": (
        tr("sending between stages"),
        tr("it needs faster links between nodes"),
    ),
    "data_communication": (
        tr("reducing gradients"),
        tr("a larger batch or faster links would shrink it"),
    ),
}
