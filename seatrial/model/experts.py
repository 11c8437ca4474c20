"""A mixture of experts, with the routers of Mixtral, Qwen and DeepSeek.

Capacity and the balancing loss are taken over each sequence. DeepSpeed's own layer takes them
over a rank's micro-batch, so that each layout would train another model.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.backends.kernels.plain import Groups, Kernels
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import exchanged, gathered, with_summed_gradient
from seatrial.distributed.mesh import Axis, Shard, Split
from seatrial.model.layers import GroupedLinear, ReplicatedLinear, SwiGlu, recomputed

_TINY = 1e-20  # every sigmoid of a token may underflow


class RoutingRecord:
    """What a model's routers did since the last `take`, and how strongly they are balanced."""

    def __init__(self) -> None:
        self.gradient_scale = 1.0
        """A sequence's weight in the step's loss: the loss scale over this rank's sequences."""
        self.bias: Tensor | None = None
        """By layer and expert, for the whole model. It is no buffer, so that it stays in fp32."""
        self._sums: dict[int, Tensor] = {}

    def start_bias(self, shape: Shape, device: torch.device) -> Tensor:
        bias = torch.zeros(shape.layers, shape.experts, device=device)
        self.bias = None if shape.bias_rate is None else bias
        return bias

    def balance(self, shape: Shape, table: Tensor) -> None:
        """DeepSeek-V3's balancing without a loss. `table` is the sum of all the ranks' `take`."""
        if self.bias is not None and shape.bias_rate:
            load = table[:, 3:].detach()  # or the bias would keep every step's graph
            self.bias += shape.bias_rate * (load.mean(1, keepdim=True) - load).sign()

    def add(self, layer: int, figures: Tensor) -> None:
        self._sums[layer] = self._sums[layer] + figures if layer in self._sums else figures

    def take(self, shape: Shape, device: torch.device) -> Tensor:
        """For each layer: the sequences, their summed balancing loss, drops, each expert's load."""
        table = torch.zeros(shape.layers, 3 + shape.experts, device=device)
        while self._sums:
            layer, figures = self._sums.popitem()
            table[layer] = figures
        return table


class Router(nn.Module):
    def __init__(self, shape: Shape, tensor: Axis) -> None:
        super().__init__()
        self.tensor, self.is_sigmoid = tensor, shape.scoring == "sigmoid"
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.hidden))

    def forward(self, x: Tensor) -> Tensor:
        # In fp32, since rounding would decide between close experts.
        weight = with_summed_gradient(self.weight, self.tensor)
        logits = F.linear(x.float(), weight.float())
        return logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)


def _choose(scores: Tensor, bias: Tensor | None, shape: Shape) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their gates. The bias sways the choice alone."""
    merits = scores.detach() if bias is None else scores.detach() + bias
    if shape.top_groups < shape.expert_groups:
        groups = merits.unflatten(-1, (shape.expert_groups, -1))
        # DeepSeek-V2 ranks a group by its best expert, and V3 by its best two.
        best = groups.topk(min(groups.shape[-1], 1 if bias is None else 2)).values.sum(-1)
        is_out = torch.ones_like(best).scatter_(-1, best.topk(shape.top_groups).indices, 0).bool()
        merits = groups.masked_fill(is_out[..., None], -math.inf).flatten(-2)
    chosen = merits.topk(shape.top_k).indices
    gates = scores.gather(-1, chosen)
    if shape.normalize_gates:
        gates = gates / (gates.sum(-1, keepdim=True) + _TINY)
    return chosen, gates if shape.gate_scale == 1 else gates * shape.gate_scale


class GroupedSwiGlu(nn.Module):
    """All of a rank's experts, as two grouped products."""

    def __init__(self, shape: Shape, split: Split, kernels: Kernels, selective: bool) -> None:
        super().__init__()
        self.kernels, self.selective = kernels, selective
        own, tensor, ffn = split.expert.share(shape.experts), split.tensor, shape.ffn
        outputs, inputs = Shard.of(1, [ffn, ffn], tensor), Shard.of(2, [ffn], tensor)
        self.gate_up = GroupedLinear(own, (2 * ffn, shape.hidden), outputs, tensor, kernels)
        self.down = GroupedLinear(own, (shape.hidden, ffn), inputs, tensor, kernels)

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        gate_up = self.gate_up(rows, groups)
        return self.down(recomputed(self.selective, self.kernels.swiglu, gate_up), groups)


class Experts(nn.Module):
    """It waits for the device at most once: if rows leave or are dropped, or for a plain kernel."""

    def __init__(
        self, shape: Shape, split: Split, layer: int, record: RoutingRecord, kernels: Kernels
    ) -> None:
        super().__init__()
        self.shape, self.split, self.layer, self.record = shape, split, layer, record
        selective = split.layout.recompute_of(layer) == "selective"
        self.router = Router(shape, split.tensor)
        self.experts = GroupedSwiGlu(shape, split, kernels, selective)
        if shape.shared_ffn:
            widths = (shape.hidden, shape.shared_ffn, shape.hidden)
            self.shared = SwiGlu(widths, split.tensor, kernels, (False, False), selective)
        if shape.shared_ffn and shape.shared_gate:
            self.shared_gate = ReplicatedLinear(shape.hidden, 1, split.tensor, kernels, bias=False)
        self._combined: Callable[..., Tensor] = _combined

    def compile_parts(self) -> None:
        """Those whose shapes do not depend on the routing."""
        self._combined = torch.compile(_combined, dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        routed = self._routed(x)
        if not self.shape.shared_ffn:
            return routed
        shared = self.shared(x)
        return routed + (
            shared * self.shared_gate(x).sigmoid() if self.shape.shared_gate else shared
        )

    def _routed(self, x: Tensor) -> Tensor:
        shape, scores, bias = self.shape, self.router(x), self.record.bias
        chosen, gates = _choose(scores, None if bias is None else bias[self.layer], shape)
        if self.training:
            if shape.scoring == "sigmoid":
                scores = scores / (scores.sum(-1, keepdim=True) + _TINY)
            chosen, gates = self._ration(scores, chosen, gates)

        # Sorted by expert. A dropped choice has the number after the last expert's.
        chosen = chosen.flatten()
        order, places = _sorted(chosen)
        ones = torch.ones_like(chosen, dtype=torch.float32)  # `bincount` would wait
        counts = ones.new_zeros(shape.experts + 1).scatter_add_(0, chosen, ones)[:-1]
        rows = _Permuted.apply(x.flatten(0, 1), order // shape.top_k, places)
        if self.split.expert.size > 1:
            outputs = self._compute_elsewhere(rows, counts.int())
        else:
            groups, may_drop = Groups(counts), self.training and shape.capacity
            outputs = self.experts(rows[: sum(groups.counts)] if may_drop else rows, groups)
        if dropped := len(rows) - len(outputs):
            outputs = F.pad(outputs, (0, 0, 0, dropped))
        return self._combined(outputs, order, places, gates).view_as(x)

    def _ration(
        self, probabilities: Tensor, chosen: Tensor, gates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Drops each sequence's choices past an expert's capacity, and adds the balancing loss."""
        shape, sequence = self.shape, self.split.sequence
        picks = torch.zeros_like(probabilities).scatter_(-1, chosen, 1)
        own, places = self.split.own_pieces, self.split.layout.sequence_pieces
        by_piece = picks.unflatten(1, (len(own), -1))
        everyones = torch.cat(gathered(by_piece.sum(2), sequence), dim=1).unbind(1)
        loads = torch.stack([everyones[places.index(n)] for n in range(len(places))], dim=1)
        choices = chosen[0].numel() * sequence.size
        if shape.capacity:
            earlier = torch.stack([loads[:, :piece].sum(1) for piece in own], dim=1)
            place = (by_piece.cumsum(2) + earlier[:, :, None]).flatten(1, 2).gather(-1, chosen)
            limit = math.ceil(shape.capacity * choices / shape.experts)
            chosen = chosen.masked_fill(place > limit, shape.experts)
        # Switch Transformer's loss, which is 1 at an even load.
        load = loads.sum(1) / choices
        balance = shape.experts * (load * probabilities.mean(1)).sum()
        drops = (chosen == shape.experts).sum()
        totals = torch.stack([balance.new_full((), len(picks)), balance.detach(), drops])
        figures = torch.cat([totals, picks.sum((0, 1))])
        return chosen, _Balanced.apply(gates, balance, figures, self)

    def _compute_elsewhere(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends each row to its expert's rank, and brings the output back."""
        axis, ones = self.split.expert, [1] * self.split.expert.size
        outgoing = counts.view(axis.size, -1)
        incoming = exchanged(outgoing, axis, ones, ones)
        by_rank = torch.stack([outgoing, incoming]).tolist()
        sent, received = ([sum(row) for row in table] for table in by_rank)
        groups = Groups(incoming.sum(0), [sum(column) for column in zip(*by_rank[1], strict=True)])
        arrived = exchanged(rows[: sum(sent)], axis, sent, received)
        if (own := incoming.shape[1]) == 1:
            return exchanged(self.experts(arrived, groups), axis, received, sent)
        # They arrive by rank, and within that by expert.
        owners = torch.arange(own, device=rows.device).repeat(axis.size)
        order, places = _sorted(
            owners.repeat_interleave(incoming.flatten(), output_size=len(arrived))
        )
        outputs = self.experts(_Permuted.apply(arrived, order, places), groups)
        return exchanged(_Permuted.apply(outputs, places, order), axis, received, sent)


def _sorted(experts: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts them, and each one's place in it."""
    order = experts.float().argsort(stable=True)  # an Ascend sorts integers on its slow AiCpu
    numbers = torch.arange(len(order), device=order.device)
    return order, torch.empty_like(order).scatter_(0, order, numbers)


def _combined(outputs: Tensor, order: Tensor, places: Tensor, gates: Tensor) -> Tensor:
    """Each token's sum of its experts' outputs."""
    by_token = _Permuted.apply(outputs, places, order).view(*gates.shape, -1)
    return (by_token * gates[..., None].to(outputs.dtype)).sum(-2)


class _Permuted(torch.autograd.Function):
    """Takes each row equally often. `places` says where each went, so the way back gathers too.

    Autograd would add them up atomically, which on a GPU is slow and differs from run to run.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taken: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(taken) // max(1, len(rows))
        return rows.index_select(0, taken)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        back = gradient.index_select(0, *ctx.saved_tensors)
        return back.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else back, None, None


class _Balanced(torch.autograd.Function):
    """Joins the balancing loss to the backward pass here, so no pipeline has to carry it.

    The figures are recorded here too: recomputation runs the forward pass twice, but not this.
    """

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, balance: Tensor, figures: Tensor, owner: Experts
    ) -> Tensor:
        ctx.figures, ctx.owner = figures, owner
        return gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        owner: Experts = ctx.owner
        owner.record.add(owner.layer, ctx.figures)
        # A mean over the layers. The tensor ranks' gradients are summed later.
        terms = owner.shape.expert_layers * owner.split.tensor.size
        weight = owner.shape.aux_weight * owner.record.gradient_scale / terms
        return gradient, gradient.new_full((), weight), None, None
