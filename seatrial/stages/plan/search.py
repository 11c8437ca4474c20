"""The layouts that a trainer runs, each with the least recomputation that fits, best first."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from operator import attrgetter
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision
from seatrial.distributed.layout import Layout, check_layout, divisors, micro_batch_for
from seatrial.stages.plan.estimate import Estimate, estimate, peak_bytes
from seatrial.stages.plan.machine import Machine
from seatrial.stages.plan.spec import MAX_DEVICES
from seatrial.stages.plan.timing import step_seconds, straggling
from seatrial.stages.plan.trainers import (
    check_trainers_layout,
    interleaves,
    usual_settings,
    zero_stages,
)
from seatrial.stages.plan.workload import Stack, Workload, stage_layers

_MOST_TOKENS_A_MICRO_BATCH = 2**16
# Tokens. With fewer, gathering the keys would outweigh attending to them. Other trainers
# overlap the two.
_LEAST_A_CONTEXT_RANK, _LEAST_WHEN_OVERLAPPED = 8192, 4096
_SECONDS = attrgetter("seconds")


@dataclass(frozen=True)
class Problem:
    shape: Shape
    seq_len: int
    global_batch: int
    precision: Precision
    machine: Machine
    devices: int
    usable_memory: float = 0.9
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the layout that the user chose."""
    micro_batch: int | None = None
    compiled: bool = False
    batch_per_device: int | None = None
    """Where the batch follows the number of devices."""
    stack: Stack = "seatrial"
    interleave: int = 1

    @property
    def is_ours(self) -> bool:
        return self.stack == "seatrial"

    def check(self, layout: Layout, is_whole: bool = True) -> None:
        """Refuses what the trainer would. Unless `is_whole`, the layout has only what is fixed."""
        if self.is_ours:
            check_layout(layout, self.shape, self.seq_len, self.precision)
        else:
            work = (self.shape, self.seq_len, self.precision, self.compiled)
            check_trainers_layout(self.stack, layout, *work, is_whole)

    def room_bytes(self, ranks: int) -> float:
        return self.usable_memory * self.machine.for_ranks(ranks).memory_bytes

    def needed_bytes(self, load: Workload) -> float:
        return sum(peak_bytes(load, self.machine.profile.is_host).values())

    def workload(self, layout: Layout, micro_batch: int) -> Workload:
        sizes = (self.shape, self.seq_len, self.global_batch, micro_batch)
        return Workload(
            *sizes,
            self.precision,
            layout,
            self.compiled,
            self.stack,
            interleave=self.interleave,
            splits_norms=not self.is_ours,
            whole_experts=not self.is_ours and layout.ep > 1,
        )


def best_layouts(problem: Problem, count: int) -> list[Estimate]:
    """Each split of the devices appears once, at its best."""
    _check_what_is_set(problem)
    splits = filter(None, _splits(problem))
    bounded = [(min(_least_seconds(problem, one) for one in split), split) for split in splits]
    found: list[Estimate] = []
    for least, layouts in sorted(bounded, key=lambda pair: pair[0]):
        if len(found) == count and least > found[-1].seconds:
            break
        loads = (
            load
            for layout in layouts
            for chunks in interleaves(problem.stack, problem.shape, layout.pp)
            for load in _fitting(replace(problem, interleave=chunks), layout)
        )
        options = sorted((estimate(load, problem.machine) for load in loads), key=_SECONDS)
        found = sorted([*found, *options[:1]], key=_SECONDS)[:count]
    return found


def leanest(problem: Problem) -> Workload:
    """The workload that needs the least memory."""
    loads = [_lean(problem, layout) for layouts in _splits(problem) for layout in layouts]
    if not loads:
        raise BadInput(
            ngettext(
                "No layout of this model has {:,} rank and shares out train.global_batch={}",
                "No layout of this model has {:,} ranks and shares out train.global_batch={}",
                problem.devices,
                problem.devices,
                problem.global_batch,
            )
            + tr("").join(
                tr(", with parallel.{}={}", key, value) for key, value in problem.fixed.items()
            )
            + tr(", in micro-batches of {}", problem.micro_batch) * bool(problem.micro_batch)
            + tr(". Change plan.devices or one of those.")
        )
    return min(loads, key=problem.needed_bytes)


def fewest_devices(problem: Problem, batch_is_fixed: bool) -> int | None:
    """The least number, in whole nodes, on which some layout fits."""
    node, fewest = problem.machine.profile.devices_per_node, MAX_DEVICES + 1
    for split in sorted(_model_splits(problem), key=lambda one: math.prod(one.values())):
        replica = _replica(split)
        unit = math.lcm(split["ep"], node // math.gcd(node, replica))
        sizes: range | list[int] = range(unit, (fewest - 1) // replica + 1, unit)
        if "dp" in problem.fixed or batch_is_fixed:
            allowed = (
                [problem.fixed["dp"]] if "dp" in problem.fixed else divisors(problem.global_batch)
            )
            sizes = [dp for dp in allowed if dp in sizes]

        def fits(dp: int, split: dict[str, int] = split) -> bool:
            # An unset batch grows with the devices, and so keeps the pipeline full.
            batch = dp * split["pp"] * (problem.micro_batch or 2)
            if batch_is_fixed:
                batch = problem.global_batch
            elif problem.batch_per_device:
                batch = dp * _replica(split) * problem.batch_per_device
            wider = replace(problem, global_batch=batch)
            most_split = list(_with_zero(wider, split | {"dp": dp}))[-1:]
            return any(
                wider.needed_bytes(_lean(wider, one)) <= wider.room_bytes(one.ranks)
                for one in most_split
            )

        if sizes and fits(sizes[-1]):
            fewest = replica * sizes[bisect_left(sizes, True, key=fits)]
    return fewest if fewest <= MAX_DEVICES else None


def _check_what_is_set(problem: Problem) -> None:
    """By the trainer's and the launcher's rules, so that the error names the real cause."""
    layout, devices = Layout(**problem.fixed), problem.devices
    problem.check(layout, is_whole=False)
    node, size = _ranks_a_node(problem, devices), problem.machine.profile.devices_per_node
    if not node:
        raise BadInput(
            "{:,} devices cannot be spread evenly over nodes of {}. Plan for {} or {}.",
            devices,
            size,
            devices - devices % size,
            devices - devices % size + size,
        )
    if node % layout.tp:
        raise BadInput(
            ngettext(
                "parallel.tp={} does not divide the {} rank of a node, and a tensor group must "
                "stay inside one. Set parallel.tp={}.",
                "parallel.tp={} does not divide the {} ranks of a node, and a tensor group must "
                "stay inside one. Set parallel.tp={}.",
                node,
                layout.tp,
                node,
                math.gcd(layout.tp, node),
            )
        )


def _ranks_a_node(problem: Problem, devices: int | None) -> int:
    """0 if the nodes cannot have equally many."""
    profile = problem.machine.profile
    if not devices:
        return profile.devices_per_node
    nodes = 1 if profile.is_host else math.ceil(devices / profile.devices_per_node)
    return 0 if devices % nodes else devices // nodes


def _model_splits(problem: Problem, devices: int | None = None) -> Iterator[dict[str, int]]:
    """Every way to split the model itself, among a number of devices if one is given."""
    shape, node = problem.shape, _ranks_a_node(problem, devices)
    most_cp = problem.seq_len // (
        _LEAST_A_CONTEXT_RANK if problem.is_ours else _LEAST_WHEN_OVERLAPPED
    )
    options = {
        "tp": divisors(math.gcd(shape.kv_heads, node)),
        "sp": divisors(math.gcd(shape.heads, problem.seq_len)) if problem.is_ours else [1],
        "cp": [cp for cp in divisors(problem.seq_len) if cp == 1 or cp <= most_cp],
        "pp": [pp for pp in range(1, shape.layers + 1) if not devices or devices % pp == 0],
        "ep": divisors(shape.experts or 1),
    }
    options |= {key: [value] for key, value in problem.fixed.items() if key in options}
    for sizes in product(*options.values()):
        split = dict(zip(options, sizes, strict=True))
        is_even = shape.heads % (split["tp"] * split["sp"]) == 0
        # Other trainers share experts out among tensor and context ranks too.
        ranks = math.prod(sizes) if problem.is_ours else _replica(split)
        if is_even and (not devices or devices % ranks == 0):
            yield split


def _replica(split: Mapping[str, int]) -> int:
    """The ranks that work on one micro-batch."""
    return split["tp"] * split["sp"] * split["cp"] * split["pp"]


def _splits(problem: Problem) -> Iterator[list[Layout]]:
    for split in _model_splits(problem, problem.devices):
        dp = problem.devices // _replica(split)
        if problem.fixed.get("dp", dp) == dp:
            yield list(_with_zero(problem, split | {"dp": dp}))


def _with_zero(problem: Problem, split: dict[str, int]) -> Iterator[Layout]:
    """The layout in each ZeRO stage that the trainer allows."""
    for zero in [problem.fixed["zero"]] if "zero" in problem.fixed else zero_stages(problem.stack):
        if zero and zero > 1 and split["pp"] > 1:
            return
        usual = usual_settings(problem.stack, split["tp"], problem.compiled)
        layout = Layout.model_construct(**{**usual, **problem.fixed, **split, "zero": zero})
        layout = layout.with_usual_overlap(problem.precision, problem.machine.profile.is_host)
        try:
            problem.check(layout)
            whole = layout if problem.is_ours else Layout.model_construct(dp=layout.dp)
            micro_batch_for(whole, problem.global_batch, problem.micro_batch)
        except BadInput:
            continue
        yield layout


def _micro_batches(problem: Problem, layout: Layout) -> list[int]:
    if problem.micro_batch:
        return [problem.micro_batch]
    least = 1 + (problem.is_ours and layout.tp_overlap and layout.tp > 1)
    first, *larger = [n for n in divisors(problem.global_batch // layout.dp) if n >= least]
    return [
        first,
        *(
            n
            for n in larger
            if n * problem.seq_len / layout.sequence_ranks <= _MOST_TOKENS_A_MICRO_BATCH
        ),
    ]


def _least_seconds(problem: Problem, layout: Layout) -> float:
    """No micro-batch beats this: all is cheapest with the largest, but the pipeline's bubble."""
    sizes, machine = _micro_batches(problem, layout), problem.machine.for_ranks(layout.ranks)
    parts = step_seconds(problem.workload(layout, sizes[-1]), machine)
    chunks = max(interleaves(problem.stack, problem.shape, layout.pp))
    saved = parts["pipeline_bubble"] * (1 - sizes[0] / sizes[-1] / chunks)
    saved += parts["pipeline_communication"] * (chunks > 1)
    saved += parts["data_communication"] * bool(layout.overlap)  # recomputation may hide more
    return sum(parts.values()) - saved * (1 + straggling(machine, layout.ranks))


def _lean(problem: Problem, layout: Layout) -> Workload:
    most = layout.model_copy(update={"recompute": problem.fixed.get("recompute", "full")})
    return problem.workload(most, _micro_batches(problem, layout)[0])


def _fitting(problem: Problem, layout: Layout) -> Iterator[Workload]:
    """A micro-batch that is large already is not made larger at the price of recomputation."""
    room = problem.room_bytes(layout.ranks)

    def loaded(recompute: object, micro_batch: int) -> Workload:
        return problem.workload(layout.model_copy(update={"recompute": recompute}), micro_batch)

    def fits(load: Workload) -> bool:
        return problem.needed_bytes(load) <= room

    if not fits(_lean(problem, layout)):
        return
    for micro in _micro_batches(problem, layout):
        if problem.interleave > 1 and problem.global_batch // layout.dp // micro % layout.pp:
            continue  # an interleaved pipeline takes its micro-batches a stage's worth at a time
        if fits(plain := problem.workload(layout, micro)):
            yield plain
            continue
        if "recompute" in problem.fixed or not fits(full := loaded("full", micro)):
            return
        if fits(selective := loaded("selective", micro)):
            yield selective
        stages = stage_layers(problem.shape, problem.seq_len, layout.pp, problem.is_ours)

        def partly(each: int, micro: int = micro, stages: list[range] = stages) -> Workload:
            return loaded(tuple(layer for stage in stages for layer in stage[:each]), micro)

        # Megatron recomputes equally many in each chunk, and torchtitan has no such count.
        counts = range(0, max(map(len, stages)), problem.interleave)[1:]
        counts = range(0) if problem.stack == "fsdp" else counts
        place = bisect_left(counts, True, key=lambda each: fits(partly(each)))
        yield partly(counts[place]) if place < len(counts) else full
        if micro * problem.seq_len // layout.sequence_ranks >= _MOST_TOKENS_A_MICRO_BATCH // 8:
            return
