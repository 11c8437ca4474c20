"""A rank's tensors at their peak, by part, on the fullest pipeline stage."""

from seatrial.core.layout import Recompute
from seatrial.stages.plan.workload import Stage, Workload

Bytes = dict[str, float]

PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
# As in model/loss.py.
_CHUNK_LOGITS = {True: 2**22, False: 2**28}


def peak_bytes(load: Workload, is_host: bool) -> Bytes:
    kept: Bytes = {
        how: layer_activations(load, how, is_host) for how in ("none", load.usual_recompute, "full")
    }
    moments = (
        one for stage in load.distinct_stages for one in _moments(load, stage, kept, is_host)
    )
    return dict(zip(PARTS, max(moments, key=sum), strict=True))


def layer_activations(load: Workload, how: Recompute | str, is_host: bool) -> float:
    """The bytes that one layer keeps of one micro-batch for its backward pass."""
    shape, tp = load.shape, load.layout.tp
    if not load.is_ours:
        return _as_megatron_counts(load, how)
    hidden, query, kv, ffn = (
        shape.hidden,
        shape.query_width / tp,
        shape.kv_width / tp,
        shape.ffn / tp,
    )
    if how == "full":
        return load.tokens * hidden * load.width
    is_lean = how == "selective"
    # Each norm's input and output. A CPU's RMSNorm also keeps what it has before its weight.
    numbers = 4.0 * hidden + 2 * hidden * (is_host and not (shape.is_pangu or load.compiled))
    numbers += query + 2 * kv + query  # what attention reads, and what it gives
    if load.layout.sp > 1 and not is_lean:
        numbers += query + (query + 2 * kv) * shape.is_pangu
    elif not (shape.is_pangu or is_lean):
        numbers += query + kv  # rotated
    if not shape.is_gated:
        numbers += 2 * ffn
    else:
        inner = (3 if is_lean or (load.compiled and not shape.experts) else 4) * ffn
        numbers += shape.top_k * (inner + 3 * hidden) if shape.experts else inner
    return load.tokens * numbers * load.width


def _as_megatron_counts(load: Workload, how: str) -> float:
    """Korthikanti et al. 2022, table 2, with the feed-forward layer's real width."""
    shape, tp = load.shape, load.layout.tp
    repeated = tp if load.splits_norms else 1
    if how == "full":
        return 2 * load.tokens * shape.hidden / repeated
    split = 4 * (shape.query_width + shape.kv_width) + (6 if shape.is_gated else 4) * shape.ffn
    scores = 5 * shape.heads * load.seq_len * (how == "none" and not load.flash_attention)
    return load.tokens * (10 * shape.hidden / repeated + (split + scores) / tp)


def _moments(load: Workload, stage: Stage, kept: Bytes, is_host: bool) -> list[list[float]]:
    """Two moments may be the peak: when a backward pass begins, and when the update does."""
    layout, width, zero = load.layout, load.width, load.zero
    params, partition = sum(load.params_of(stage)), load.partition_of(stage)
    weights = width * (partition if zero == 3 else params)
    # Two moments, and a master copy wherever ZeRO or half precision is on.
    optimizer = partition * (12 if zero or width == 2 else 8) * (is_host or not layout.offload)
    activations = _activations(load, stage, kept)
    if not load.is_ours:
        gradients = 4 * (partition if zero > 1 else params)
        return [[weights, gradients, optimizer, activations, 0.0]]
    bucket = min(load.shape.params * width, layout.bucket_mib * 2**20)
    gradients = width * (partition if zero > 1 else params)
    is_first_pass = load.micro_batches <= 1 and zero < 3
    largest = width * max(
        load.table_params * (stage.index == 0 or stage.is_last), *load.layer_params
    )
    gathered = min(width * params, bucket + largest)  # ZeRO-3 fetches ahead
    standing = {0: 0.0, 1: bucket, 2: bucket, 3: bucket + gathered}[zero]
    # ZeRO 1 and 2 make their bucket when the first backward pass begins.
    in_loss = _loss_bytes(load, is_host) * stage.is_last + standing * (not is_first_pass)
    working = max(in_loss, standing + _backward_bytes(load, stage, kept))
    update = {0: params * width, 1: bucket + 4 * partition, 2: bucket + largest + 4 * partition}
    return [
        [weights, gradients * (not is_first_pass), optimizer, activations, working],
        [weights, gradients, optimizer, 0.0, update.get(zero, standing + 4 * partition)],
    ]


def _activations(load: Workload, stage: Stage, kept: Bytes) -> float:
    """A stage holds a micro-batch for itself and for each later one."""
    pp = load.layout.pp
    in_flight = min(load.micro_batches, pp - stage.index)
    if load.interleave > 1:
        in_flight *= 1 + (pp - 1) / (pp * load.interleave)
    plain = stage.layers - stage.recomputed
    return in_flight * (plain * kept[load.usual_recompute] + stage.recomputed * kept["full"])


def _loss_bytes(load: Workload, is_host: bool) -> float:
    """A chunk's logits and log-probabilities, the last chunk's, and the head's gradients."""
    shape, tp = load.shape, load.layout.tp
    columns = shape.vocab / tp
    rows = max(256, _CHUNK_LOGITS[is_host] // (shape.vocab if tp == 1 else 32 * shape.hidden))
    chunks = (
        min(2, load.tokens / rows) * min(rows, load.tokens) if load.tokens > rows else load.tokens
    )
    logits = columns * (chunks * 4 + min(chunks, 1.5 * rows) * load.width)
    return logits + 4 * load.table_params + 4 * load.tokens * shape.hidden * load.width


def _backward_bytes(load: Workload, stage: Stage, kept: Bytes) -> float:
    """The gradients that flow through one layer, and what is recomputed for it."""
    shape = load.shape
    rows = load.tokens * (shape.top_k / (shape.experts // load.layout.ep) if shape.experts else 1)
    flowing = load.width * (2 * rows * shape.ffn / load.layout.tp + 2 * load.tokens * shape.hidden)
    return flowing + kept["none"] * bool(stage.recomputed) + 4 * load.table_params * stage.is_last
