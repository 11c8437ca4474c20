"""The work of a forward pass over one micro-batch on one rank: FLOPs, bytes moved, and kernels."""

from dataclasses import dataclass

from seatrial.stages.plan.workload import Workload

# Flash attention skips what the causal mask hides, but only in whole blocks of keys.
_KEYS_A_BLOCK = {False: 128, True: 512}
# Each score also costs an exponential and a few sums: as much as this many more dimensions.
_SOFTMAX_AS_DIMENSIONS = 12


@dataclass(frozen=True)
class Work:
    matmul_flops: float = 0.0
    attention_flops: float = 0.0
    matmul_bytes: float = 0.0
    """The operands, which a matmul must read and write however fast it multiplies."""
    other_bytes: float = 0.0
    kernels: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __mul__(self, times: float) -> "Work":
        return Work(*(value * times for value in vars(self).values()))


def matmul(rows: float, inner: float, columns: float, width: int) -> Work:
    moved = rows * inner + inner * columns + rows * columns
    return Work(matmul_flops=2 * rows * inner * columns, matmul_bytes=moved * width, kernels=1)


def layer_without_attention(load: Workload, is_host: bool) -> Work:
    shape, tp, tokens, width = load.shape, load.layout.tp, load.tokens, load.width
    hidden, ffn, query, kv = (
        shape.hidden,
        shape.ffn / tp,
        shape.query_width / tp,
        shape.kv_width / tp,
    )
    experts = shape.experts // load.layout.ep or 1
    chosen = shape.top_k if shape.experts else 1
    rows, ups = tokens * chosen / experts, 2 if shape.is_gated else 1
    work = matmul(tokens, hidden, query + 2 * kv, width) + matmul(tokens, query, hidden, width)
    work += (matmul(rows, hidden, ups * ffn, width) + matmul(rows, ffn, hidden, width)) * experts
    # Numbers read and written, a token. Unfused, each arithmetic step is a pass of its own.
    is_fused = load.compiled or not load.is_ours
    norm = 7 if is_host and not (is_fused or shape.is_pangu) else 2
    repeated = (2 * norm + 6) * hidden / (tp if load.splits_norms else 1)
    rope = 0 if shape.is_pangu else (2 if is_fused else 9) * (query + kv)
    activation = chosen * ffn * (2 if not shape.is_gated else 3 if is_fused else 5)
    kernels = 8 if is_fused or shape.is_pangu else 22
    routing = 0.0
    if shape.experts:
        work += matmul(tokens, hidden, shape.experts, 4)
        routing, kernels = (11 * chosen + 2) * hidden, kernels + 20 + 5 * experts
    moved = tokens * width * (repeated + rope + activation + routing)
    return work + Work(other_bytes=moved, kernels=kernels)


def last_matmul(load: Workload) -> Work:
    """Of a dense layer."""
    return matmul(load.tokens, load.shape.ffn / load.layout.tp, load.shape.hidden, load.width)


def attention_core(load: Workload, is_host: bool) -> Work:
    """The scores, their softmax, and the weighted sum of the values."""
    shape = load.shape
    rows = load.tokens * shape.heads / load.layout.tp
    scores, operands = rows * load.seq_len, 4 * rows * shape.head_size * load.width
    if load.flash_attention:
        computed = min(1.0, (1 + _KEYS_A_BLOCK[is_host] / load.seq_len) / 2)
        flops = 4 * scores * computed * (shape.head_size + _SOFTMAX_AS_DIMENSIONS)
        return Work(attention_flops=flops, other_bytes=operands, kernels=2)
    # The scores are written, then read and written by the softmax and the dropout, then read.
    moved = operands + 6.5 * scores * load.width
    return Work(attention_flops=4 * scores * shape.head_size, other_bytes=moved, kernels=4)


def head(load: Workload) -> Work:
    """With the loss, whose passes over the logits are in fp32."""
    columns = load.shape.vocab / load.layout.tp
    # torch's own loss casts them and keeps each pass apart, which doubles the traffic.
    passes = 4 if load.stack == "fsdp" else 2
    loss = Work(other_bytes=passes * 4 * load.tokens * columns, kernels=12)
    return matmul(load.tokens, load.shape.hidden, columns, load.width) + loss
