"""Compiles as much of a model as its layout allows. The time counts as start-up, not as a step."""

import traceback
from dataclasses import replace

import torch
from torch import nn

from seatrial.backends.kernels import plain
from seatrial.backends.kernels.products import Linear
from seatrial.core.errors import first_line
from seatrial.core.events import Warned
from seatrial.core.messages import tr
from seatrial.core.shape import COLOURS
from seatrial.distributed.rank import Rank
from seatrial.model.decoder import Decoder
from seatrial.model.experts import Experts
from seatrial.training.job import TrainJob
from seatrial.training.picture_loader import PictureBatch

# Past this many graphs of one function, torch would quietly stop compiling. fp8 alone has 12.
_MOST_GRAPHS = 64


def can_compile(rank: Rank) -> bool:
    """All ranks compile, or none does."""
    is_emulated = rank.backend.capabilities.emulates  # compiled code would skip the roundings
    problem = tr("the arithmetic is emulated") if is_emulated else _compiler_problem(rank.device)
    if rank.total([float(problem is not None)]) == [0]:
        return True
    reason = problem or tr("it failed on another rank")
    message = tr("torch.compile does not work here ({}), so the run is eager.", reason)
    rank.emit(Warned(message=message))
    return False


def _compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # no C++ compiler, no Triton, or an unsupported device
        traceback.print_exc()
        return first_line(error)
    return None


def compile_model(model: Decoder, job: TrainJob, device: torch.device) -> None:
    torch.compiler.reset()  # the graphs of the worker's earlier jobs
    torch._dynamo.config.cache_size_limit = _MOST_GRAPHS
    _compile_kernels(model.kernels, job)
    for block in model.blocks.values():
        for unit in _without_collectives(block, job):
            unit.compile(dynamic=False)
        if isinstance(block.ffn, Experts):
            block.ffn.compile_parts()
    for block in model.vision.blocks if job.shape.patches and job.layout.zero != 3 else ():
        block.compile(dynamic=False)
    _warm_up(model if job.layout.zero != 3 else _one_layer_of(model, job, device), job, device)


def _compile_kernels(kernels: plain.Kernels, job: TrainJob) -> None:
    """For where they are called outside a larger graph. Inside one, they become part of it."""
    # The rows that a rank's experts get differ from pass to pass, if any leave or are dropped.
    has_uneven_rows = bool(job.shape.experts and (job.layout.ep > 1 or job.shape.capacity))
    for kind in ("norm", "rope", "swiglu", "loss"):
        if getattr(kernels, kind) is (function := getattr(plain, kind)):
            is_dynamic = kind == "swiglu" and has_uneven_rows
            setattr(kernels, kind, torch.compile(function, dynamic=is_dynamic))
    if isinstance(kernels.fp8, Linear) and job.layout.zero == 3:
        kernels.fp8 = kernels.fp8.compiled()


def _without_collectives(block: nn.Module, job: TrainJob) -> list[nn.Module]:
    """The largest parts that make one graph."""
    layout, shape = job.layout, job.shape
    if layout.zero == 3:  # a graph would keep views of its weights, which ZeRO could not free
        return []
    is_whole = layout.sequence_ranks == 1 and not job.masks_attention
    is_dense = not isinstance(block.ffn, Experts)
    if layout.tp == 1 and is_whole and is_dense:
        return [block]
    units = [block.get_submodule(name) for name in ("attention_norm", "ffn_norm")]
    # The gradients of these are summed over the tensor ranks.
    is_summed = layout.tp > 1 and (shape.has_bias("out") or shape.qk_norm or shape.kv_rank)
    attention = block.get_submodule("attention")
    units += [] if is_summed else [attention] if is_whole else attention.children()
    is_summed = layout.tp > 1 and shape.has_bias("down")
    return [*units, block.get_submodule("ffn")] if is_dense and not is_summed else units


def _one_layer_of(model: Decoder, job: TrainJob, device: torch.device) -> Decoder:
    """ZeRO-3's own weights cannot be used until its engine has started."""
    with torch.device(device):
        small = Decoder(job.shape, replace(model.split, layers=range(1)), model.kernels)
    for parameter in small.to(plain.DTYPES[job.precision]).parameters():
        parameter.data.zero_()
    small.routing.start_bias(job.shape, device)
    return small


def _warm_up(model: Decoder, job: TrainJob, device: torch.device) -> None:
    size = (job.micro_batch, job.seq_len // job.layout.sequence_ranks)
    x = tokens = torch.zeros(size, dtype=torch.long, device=device)
    if not model.split.is_first:
        x = next(model.parameters()).new_zeros(*size, job.shape.hidden).requires_grad_()
    if side := job.shape.image_size:
        pictures = torch.zeros(len(x), side, side, COLOURS, dtype=torch.uint8)
        captions = tokens[:, job.shape.patches - 1 :]
        model(*PictureBatch(pictures, captions, captions == 0, 1.0).cut(device)).backward()
    else:
        model(x, tokens).sum().backward()
    model.zero_grad()
    model.routing.take(job.shape, device)
