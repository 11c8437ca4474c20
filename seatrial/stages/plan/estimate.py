"""A workload's modelled memory, step time and MFU."""

from dataclasses import dataclass

from seatrial.core.shape import COLOURS
from seatrial.distributed.layout import Recompute
from seatrial.stages.plan.machine import Machine
from seatrial.stages.plan.timing import Seconds, step_seconds
from seatrial.stages.plan.workload import Stage, Workload

Bytes = dict[str, float]

PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
# As in model/loss.py.
_CHUNK_LOGITS = {True: 2**24, False: 2**29}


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
    numbers = 4.0 * hidden  # each norm's input and output
    numbers += query + 2 * kv + query  # what attention reads, and what it gives
    if shape.kv_rank:  # keys and values lie in one tensor until they are rotated and padded
        values, shared = shape.value_width / tp, shape.heads * shape.rotated_size / tp
        numbers += values + (values - shared - 2 * query) * is_lean
    elif load.layout.sp > 1 and not is_lean:
        numbers += query + (query + 2 * kv) * shape.is_pangu
    elif not (shape.is_pangu or is_lean):
        numbers += query + kv  # rotated
    if load.layout.cp > 1 and not is_lean:
        numbers += 2 * kv * load.layout.cp  # the whole sequence's keys and values
    numbers += 2 * shape.latent_width + (query + 2 * kv) * shape.qk_norm
    a_width = 2 if not shape.is_gated else 3 if is_lean or load.compiled else 4
    numbers += a_width * load.unrouted_ffn
    numbers += load.routed * shape.top_k * (a_width * ffn + 2 * hidden)
    return load.tokens * numbers * load.width


def _as_megatron_counts(load: Workload, how: str) -> float:
    """Korthikanti et al. 2022, table 2, with the feed-forward layer's real width."""
    shape, tp = load.shape, load.layout.tp
    repeated = tp if load.splits_norms else 1
    if how == "full":
        return 2 * load.tokens * shape.hidden / repeated
    ffn = load.unrouted_ffn * tp + load.routed * shape.top_k * shape.ffn
    split = 4 * (shape.query_width + shape.kv_width) + (6 if shape.is_gated else 4) * ffn
    dispatched = 4 * load.routed * shape.top_k * shape.hidden * load.routed_tokens
    scores = 5 * shape.heads * load.seq_len * (how == "none" and not load.flash_attention)
    whole: float = (
        8 if shape.is_gated else 10
    ) * shape.hidden  # gated families have no dropout masks
    if load.precision == "fp8" and load.stack == "megatron":  # a matmul's input is kept in fp8
        whole, split = whole - 2 * shape.hidden, split - ffn
    whole = whole / repeated + 4 * shape.latent_width
    kept = load.tokens * (whole + (split + scores) / tp) + dispatched
    return kept / 2 if how == "selective" and load.stack == "fsdp" else kept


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
        if load.stack == "fsdp":  # its master copy is the only one, and is cast when gathered
            weights *= zero < 3
        return [[weights, gradients, optimizer, activations, _others_buffers(load, stage, kept)]]
    bucket = min(load.shape.params * width, layout.bucket_mib * 2**20)
    bucket *= (load.gradient_width / width if zero == 1 else 1) * (1 + bool(layout.overlap))
    gradients = load.gradient_width * (partition if zero > 1 else params)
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


def _others_buffers(load: Workload, stage: Stage, kept: Bytes) -> float:
    """Other trainers hold all of a micro-batch's logits, with an fp32 copy."""
    # torchtitan's loss is not fused, and keeps two more.
    a_logit = 14 if load.stack == "fsdp" and load.compiled else 6
    logits = a_logit * load.tokens * load.shape.vocab / load.layout.tp * stage.is_last
    gathered = 2 * load.width * max(load.table_params, sum(load.layer_params)) * (load.zero == 3)
    return gathered + max(logits, kept["none"] * bool(stage.recomputed))


def _activations(load: Workload, stage: Stage, kept: Bytes) -> float:
    """A stage holds a micro-batch for itself and for each later one."""
    pp = load.layout.pp
    in_flight = min(load.micro_batches, pp - stage.index)
    if load.interleave > 1:
        in_flight *= 1 + (pp - 1) / (pp * load.interleave)
    plain = stage.layers - stage.recomputed
    a_pass = plain * kept[load.usual_recompute] + stage.recomputed * kept["full"]
    return in_flight * (a_pass + _vision_activations(load))


def _vision_activations(load: Workload) -> float:
    shape, width = load.shape, load.shape.vision_hidden
    a_block = width if load.layout.recompute == "full" else 8 * width + 2 * shape.vision_ffn
    ends = COLOURS * shape.patch_size**2 + width + 2 * shape.hidden
    return load.micro_batch * shape.patches * load.width * (shape.vision_layers * a_block + ends)


def _loss_bytes(load: Workload, is_host: bool) -> float:
    """A chunk's logits with their fp32 copy, and the head's gradient with a chunk's part of it."""
    shape, tp = load.shape, load.layout.tp
    rows = _CHUNK_LOGITS[is_host] // (shape.vocab if tp == 1 else 32 * shape.hidden)
    rows = min(load.tokens, max(256, rows // 256 * 256))
    logits = rows * shape.vocab / tp * (4 if load.width == 4 else 8)
    table = (load.width + 4 * (load.tokens > rows)) * load.table_params
    return logits + table + 4 * load.tokens * shape.hidden * load.width


def _backward_bytes(load: Workload, stage: Stage, kept: Bytes) -> float:
    """The gradients that flow through one layer, and what is recomputed for it."""
    shape = load.shape
    rows = load.tokens * (shape.top_k if shape.experts else 1)
    flowing = load.width * (2 * rows * shape.ffn / load.layout.tp + 2 * load.tokens * shape.hidden)
    # A context rank's gradients of all the keys and values, before and after their exchange.
    keys = 4 * load.tokens * load.layout.cp * shape.kv_width / load.layout.tp
    flowing += load.width * keys * (load.layout.cp > 1)
    return flowing + kept["none"] * bool(stage.recomputed) + 4 * load.table_params * stage.is_last


@dataclass(frozen=True)
class Estimate:
    load: Workload
    machine: Machine
    memory: Bytes
    parts: Seconds

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values()) / 2**30

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def tokens_per_s(self) -> float:
        return self.load.tokens_per_step / self.seconds

    @property
    def tokens_per_s_per_device(self) -> float:
        """Ranks that share a CPU are one device."""
        return self.tokens_per_s * self.machine.sharers / self.load.layout.ranks

    @property
    def mfu(self) -> float:
        flops = self.tokens_per_s * self.load.shape.flops_per_token(self.load.seq_len)
        return flops / (self.machine.peak_flops * self.load.layout.ranks)


def estimate(load: Workload, machine: Machine) -> Estimate:
    machine = machine.for_ranks(load.layout.ranks)
    memory = peak_bytes(load, machine.profile.is_host)
    return Estimate(load, machine, memory, step_seconds(load, machine))
