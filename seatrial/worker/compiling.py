"""Compiles a model's blocks before its first step, or leaves them eager if that fails."""

import traceback

import torch
from torch import nn

from seatrial.core.errors import first_line
from seatrial.core.events import Warned
from seatrial.core.jobs import TrainJob
from seatrial.model.decoder import Decoder
from seatrial.worker.rank import Rank


def compile_blocks(model: Decoder, job: TrainJob, rank: Rank) -> bool:
    """All ranks compile, or none does. The time counts as start-up, not as a step."""
    problem = None if job.layout.can_compile else "under ZeRO-3"
    if rank.backend.capabilities.emulates:  # compiled code would skip the roundings
        problem = "the arithmetic is emulated"
    problem = problem or _compiler_problem(rank.device)
    if rank.total([float(problem is not None)]) != [0]:
        reason = problem or "it failed on another rank"
        rank.emit(
            Warned(message=f"torch.compile does not work here ({reason}), so the run is eager.")
        )
        return False
    for block in model.blocks.values():
        for unit in _without_collectives(block, job):
            unit.compile(dynamic=False)
    _warm_up(model, job, rank.device)
    return True


def _compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # no C++ compiler, no Triton, or an unsupported device
        traceback.print_exc()
        return first_line(error)
    return None


def _without_collectives(block: nn.Module, job: TrainJob) -> list[nn.Module]:
    """The largest parts that make one graph. Routing has shapes that depend on the data."""
    layout, shape = job.layout, job.shape
    if layout.tp == layout.sp == 1 and not shape.experts:
        return [block]
    whole_sublayers = not (layout.tp > 1 and shape.is_pangu)  # its biases' gradients are summed
    names = ["attention_norm", "ffn_norm"]
    names += ["attention"] * (whole_sublayers and layout.sp == 1)
    names += ["ffn"] * (whole_sublayers and not shape.experts)
    return [block.get_submodule(name) for name in names]


def _warm_up(model: Decoder, job: TrainJob, device: torch.device) -> None:
    tokens = torch.zeros(
        job.micro_batch, job.seq_len // job.layout.sp, dtype=torch.long, device=device
    )
    x = tokens
    if not model.split.is_first:
        x = next(model.parameters()).new_zeros(*tokens.shape, job.shape.hidden).requires_grad_()
    model(x, tokens).sum().backward()
    model.zero_grad()
    model.routing.take(job.shape, device)
