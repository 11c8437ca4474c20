"""Takes the fingerprint: the first batch through the real engine, leaving the weights as they were.

Gradients are read from Adam's first moment. So they are what the optimizer really got, after every
reduction, and they are the same in every layout.
"""

import gc
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from seatrial.core.writing import write_atomically
from seatrial.distributed.collectives import gathered
from seatrial.distributed.pieces import Piece
from seatrial.model.parameters import tensor_sizes
from seatrial.training import engine_state
from seatrial.training.data_loader import DataLoader
from seatrial.training.engine import Batch, Engine
from seatrial.training.picture_loader import PictureLoader
from seatrial.training.records import SUMS, Fingerprint, LayerPrint, Sketch

# This and the signs are part of the fingerprint's format.
_PERIOD = 127 * SUMS
_WEIGHTS, _OUTPUT, _GRADIENT = range(3)
_TRIES_AT_A_LOSS_SCALE = 40


def take_fingerprint(
    engine: Engine, loader: DataLoader | PictureLoader, file: Path
) -> float | None:
    """On a CPU, also gives the GiB that the fullest rank's tensors took during the pass."""
    job = engine.job
    names = ["embedding", *(f"layer {n}" for n in range(job.shape.layers)), "head"]
    names = ["vision encoder"] * bool(job.shape.patches) + names
    table = torch.zeros(len(names), 3, 1 + SUMS, device=engine.rank.device)

    def add(layer: str, what: int, tensor: Tensor, salt: str, start: int = 0) -> None:
        table[names.index(layer), what] += _sketch(tensor.to(table.device), salt, start)

    outcomes = []

    def first_pass() -> None:
        outcomes.append(engine.step(loader.train(1), lr=0.0))

    if table.is_cpu and engine.zero == 3:  # it fetches weights ahead only from its second pass on
        first_pass()
        engine_state.forget_moments(engine)
    peak_bytes = peak_tensor_bytes(first_pass) if table.is_cpu else None
    while not outcomes or (outcomes[-1].overflowed and len(outcomes) < _TRIES_AT_A_LOSS_SCALE):
        first_pass()
    outcome = outcomes[-1]
    clipped_by = max(1.0, (outcome.grad_norm + 1e-6) / job.optimizer.clip)
    sizes = tensor_sizes(job.shape)
    for piece, tensor in engine_state.share_of(engine, "weight").items():
        add(_layer_of(piece.name), _WEIGHTS, *_in_place(piece, tensor, sizes[piece.name]))
    for piece, tensor in engine_state.share_of(engine, "exp_avg").items():
        gradient = tensor * (clipped_by / (1 - job.optimizer.beta1))
        add(_layer_of(piece.name), _GRADIENT, *_in_place(piece, gradient, sizes[piece.name]))
    _sketch_outputs(engine, loader.first_window(), add)
    engine_state.forget_moments(engine)
    engine.model.routing.take(job.shape, engine.rank.device)
    rows = engine.rank.summed(table).tolist()
    if engine.rank.index == 0:
        layers = [
            LayerPrint(name=name, weights=_of(row[0]), output=_of(row[1]), gradient=_of(row[2]))
            for name, row in zip(names, rows, strict=True)
        ]
        found = Fingerprint(
            precision=job.precision, data_ranks=engine.mesh.data.size, layers=layers
        )
        write_atomically(file, found.model_dump_json())
    return None if peak_bytes is None else engine.rank.highest(peak_bytes / 2**30)


def _in_place(piece: Piece, tensor: Tensor, size: tuple[int, ...]) -> tuple[Tensor, str, int]:
    """Its whole rows, with zeros for other ranks' columns; its name; and where those start."""
    width = math.prod(size[1:])
    rows = F.pad(tensor, (piece.columns.start, width - piece.columns.stop))
    return rows, piece.name, piece.rows.start * width


def _sketch_outputs(
    engine: Engine, window: Batch, add: Callable[[str, int, Tensor, str], None]
) -> None:
    """Every data rank reads the same sequence, and the first of each stage speaks for them."""
    model, mesh = engine.model, engine.mesh
    speaks = mesh.data.index == mesh.split.tensor.index == 0
    places = engine.job.layout.sequence_pieces

    def note(layer: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        pieces = torch.cat(gathered(output, mesh.split.sequence), dim=1).chunk(len(places), dim=1)
        if speaks:
            whole = torch.cat([pieces[places.index(n)] for n in range(len(places))], dim=1)
            add(layer, _OUTPUT, whole, "output")

    modules = {f"layer {number}": block for number, block in model.blocks.items()}
    modules |= {"embedding": model.embed} if mesh.split.is_first else {}
    modules |= {"vision encoder": model.vision} if model.shape.patches else {}
    hooks = [module.register_forward_hook(partial(note, n)) for n, module in modules.items()]
    try:
        loss = engine.rank.total([engine.summed_loss(window)])[0] / mesh.batch.size
    finally:
        for hook in hooks:
            hook.remove()
    if engine.rank.index == 0:  # the logits are never whole, so the loss stands for them
        add("head", _OUTPUT, torch.tensor([loss]), "output")


def _layer_of(name: str) -> str:
    owner, _, rest = name.partition(".")
    if owner == "blocks":
        return f"layer {rest.partition('.')[0]}"
    return {"norm": "head", "head": "head", "vision": "vision encoder"}.get(owner, "embedding")


def _sketch(tensor: Tensor, salt: str, start: int) -> Tensor:
    """The squared norm, then the projection. Both add up over a layer's pieces of tensors."""
    flat, (before, offset) = tensor.detach().flatten().float(), divmod(start, _PERIOD)
    rows = F.pad(flat, (offset, -(offset + len(flat)) % _PERIOD)).view(-1, _PERIOD)
    signs = _signs(f"rows of {salt}", before + len(rows))[before:]
    # No matmul here: a backend might round its inputs.
    folded = (rows * signs.to(flat.device)[:, None]).sum(0)
    sums = (folded * _signs(salt, _PERIOD).to(flat.device)).view(-1, SUMS).sum(0)
    return torch.cat([flat.square().sum()[None], sums])


def _signs(salt: str, count: int) -> Tensor:
    """Random signs from a hash, since a library's generator may change between versions."""
    bits = np.frombuffer(hashlib.shake_128(salt.encode()).digest(count), np.uint8) & 1
    return torch.from_numpy(bits.astype(np.float32) * 2 - 1)


def _of(row: list[float]) -> Sketch:
    return Sketch(norm=math.sqrt(row[0]), projection=[float(f"{x:.8g}") for x in row[1:]])


def peak_tensor_bytes(step: Callable[[], object]) -> int:
    """The peak of a CPU's tensors during a step, which its allocator does not count."""
    live = _live_storages()
    held = peak = sum(live.values())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    roots = profiler.profiler.kineto_results.experimental_event_tree()
    for event in sorted(_allocations(roots), key=lambda event: event.start_time_ns):
        # By address, since the profiler misses what a collective's own thread frees.
        address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        held -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            peak = max(peak, held := held + size)
    return peak


def _live_storages() -> dict[int, int]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = [
            one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)
        ]
        tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    live = {}
    for one in tensors:
        with suppress(RuntimeError):  # a sparse one, or one that the compiler traced with, has none
            if one.is_cpu:
                live[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
    return live


def _allocations(events: list[Any]) -> Iterator[Any]:
    while events:
        event = events.pop()
        events += event.children
        if hasattr(event.extra_fields, "alloc_size"):
            yield event
