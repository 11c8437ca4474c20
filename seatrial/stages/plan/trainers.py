"""Other trainers: the layouts that each accepts, and the flags that run one.

The rules and flags are those of Megatron-LM and MindSpeed-LLM in August 2026, and for FSDP, of
torchtitan 0.2.2.
"""

from seatrial.core.errors import BadInput
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision
from seatrial.distributed.layout import Layout, check_layout, divisors
from seatrial.stages.plan.workload import Stack, Workload

_ZERO_STAGES = {"megatron": (0, 1), "mindspeed": (0, 1), "fsdp": (2, 3)}
# No fitted run has more.
_MOST_CHUNKS = 12


def zero_stages(stack: Stack) -> tuple[int, ...]:
    """Those that are searched. Megatron's distributed optimizer is stage 1, and costs nothing."""
    return (0, 1, 2, 3) if stack == "seatrial" else (2, 3) if stack == "fsdp" else (1,)


def usual_settings(stack: Stack, tp: int, compiled: bool) -> dict[str, bool]:
    """The overlaps that the trainer's tuned recipes have. MindSpeed's constants hold its TP's."""
    if stack == "megatron":
        return {"overlap": True, "tp_overlap": tp > 1}
    if stack == "fsdp":
        return {"tp_overlap": tp > 1 and compiled}
    return {"overlap": True} if stack == "mindspeed" else {}


def interleaves(stack: Stack, shape: Shape, pp: int) -> list[int]:
    """The numbers of chunks that a stage may have. Only the last chunk may be short of layers."""
    if pp == 1 or stack not in ("megatron", "mindspeed"):
        return [1]
    each, short = _stage_size(shape, pp)
    usual = [chunks for chunks in divisors(each) if chunks <= _MOST_CHUNKS]
    return [chunks for chunks in usual if chunks == 1 or each // chunks >= short]


def _stage_size(shape: Shape, pp: int) -> tuple[int, int]:
    """A stage's layers, and how many of them the last lacks."""
    each = -(-shape.layers // pp)
    return each, each * pp - shape.layers


def check_trainers_layout(
    stack: Stack,
    layout: Layout,
    shape: Shape,
    seq_len: int,
    precision: Precision,
    compiled: bool,
    is_whole: bool,
) -> None:
    stages, is_fsdp = _ZERO_STAGES[stack], stack == "fsdp"
    # torchtitan trains in fp32 where tensor ranks have nothing sharded beside them.
    loses_precision = is_fsdp and is_whole and layout.data_ranks == 1 and precision != "fp32"
    has_no_ring = stack == "mindspeed" and seq_len > (shape.window or seq_len)
    each, short = _stage_size(shape, layout.pp)
    for is_refused, key, value, instead in (
        (layout.zero not in (None, *stages), "parallel.zero", layout.zero, stages[-1]),
        (layout.sp > 1, "parallel.sp", layout.sp, 1),
        (layout.offload, "parallel.offload", "true", "false"),
        (not isinstance(layout.recompute, str), "parallel.recompute", "[...]", "full"),
        (layout.pp > 1 and is_fsdp, "parallel.pp", layout.pp, 1),
        (precision == "fp16" and is_fsdp, "train.precision", precision, "fp32"),
        (layout.tp_overlap and is_fsdp and not compiled, "parallel.tp_overlap", "true", "false"),
        (layout.tp > 1 and loses_precision, "parallel.tp", layout.tp, 1),
        (layout.cp > 1 and has_no_ring, "parallel.cp", layout.cp, 1),
        (shape.patches, "model.image_size", shape.image_size, "null"),
    ):
        if is_refused:
            raise BadInput(
                "plan.trainer={} is not planned with {}={}. Set {}={}.",
                *(stack, key, value, key, instead),
            )
    if short >= each:
        raise BadInput(
            "parallel.pp={} leaves the last stage none of the {} layers. Choose a divisor of them.",
            layout.pp,
            shape.layers,
        )
    # The rest of the rules are our own trainer's, without DeepSpeed's limits on ZeRO and stages.
    sizes = {"tp": layout.tp, "cp": layout.cp, "ep": layout.ep, "dp": layout.ep}
    check_layout(Layout().model_copy(update=sizes | {"zero": 1}), shape, seq_len, "bf16")
    inner = layout.tp * layout.cp
    # Tensor ranks split each of a context rank's two pieces of a sequence.
    if layout.tp > 1 and (lacking := -seq_len % (2 * inner)):
        raise BadInput(
            "plan.trainer={} is not planned with {}={}. Set {}={}.",
            *(stack, "train.seq_len", seq_len, "train.seq_len", seq_len + lacking),
        )
    borrows_whole_groups = not is_fsdp or layout.ep == 1 or layout.ep % inner == 0
    if is_whole and (inner * layout.dp % layout.ep or not borrows_whole_groups):
        raise BadInput("parallel.ep={} does not suit the ranks of a stage. Change it.", layout.ep)


def flags_for(load: Workload) -> list[str]:
    """Those of the layout, the batch and the precision, without the model's and the data's."""
    flags = _torchtitan(load) if load.stack == "fsdp" else _megatron(load)
    return [
        word
        for name, value in flags.items()
        if value
        for word in ([f"--{name}"] if value is True else [f"--{name}", str(value)])
    ]


def _megatron(load: Workload) -> dict[str, object]:
    layout, has_experts = load.layout, bool(load.shape.experts)
    each, short = _stage_size(load.shape, layout.pp)
    chunk, again = each // load.interleave, load.stages[0].recomputed // load.interleave
    flags: dict[str, object] = {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "num-layers-per-virtual-pipeline-stage": load.interleave > 1 and chunk,
        "context-parallel-size": layout.cp > 1 and layout.cp,
        "expert-model-parallel-size": has_experts and layout.ep,
        "expert-tensor-parallel-size": has_experts and load.expert_tp,
        "moe-grouped-gemm": has_experts,
        "moe-token-dispatcher-type": has_experts and "alltoall",
        "sequence-parallel": layout.tp > 1,
        "use-distributed-optimizer": load.zero == 1,
        "overlap-grad-reduce": layout.overlap,
        "overlap-param-gather": layout.overlap and load.zero == 1,
        "recompute-granularity": "full"
        if again
        else layout.recompute == "selective" and "selective",
        "recompute-method": again and "block",
        "recompute-num-layers": again,
        "seq-length": load.seq_len,
        "micro-batch-size": load.micro_batch,
        "global-batch-size": load.global_batch,
        "bf16": load.precision in ("bf16", "fp8"),
        "fp16": load.precision == "fp16",
        "fp8-format": load.precision == "fp8" and "hybrid",
    }
    if load.stack == "megatron":
        flags["tp-comm-overlap"] = layout.tp_overlap and layout.tp > 1
        if short:  # a layout spells out every chunk, and so replaces their size
            whole = f"t*{chunk}|" * (layout.pp * load.interleave - 1)
            flags["pipeline-model-parallel-layout"] = f"E{whole}{'t' * (chunk - short)}L"
            flags["num-layers-per-virtual-pipeline-stage"] = None
        return flags
    padded = each * layout.pp
    return flags | {
        "num-layers": short and padded,
        "noop-layers": ",".join(map(str, range(load.shape.layers, padded))),
        "context-parallel-algo": layout.cp > 1 and "megatron_cp_algo",
        "use-ascend-coc": layout.tp_overlap and layout.tp > 1,
        "use-mcore-models": True,
        "use-flash-attn": True,
        "use-fused-rmsnorm": not load.shape.is_pangu,
        "use-fused-rotary-pos-emb": not load.shape.is_pangu,
        "use-fused-swiglu": load.shape.is_gated,
    }


def _torchtitan(load: Workload) -> dict[str, object]:
    layout = load.layout
    return {
        "parallelism.data_parallel_shard_degree": layout.dp,
        "parallelism.tensor_parallel_degree": layout.tp,
        "parallelism.context_parallel_degree": layout.cp > 1 and layout.cp,
        "parallelism.expert_parallel_degree": layout.ep > 1 and layout.ep,
        "parallelism.expert_tensor_parallel_degree": layout.ep > 1 and 1,
        "parallelism.fsdp_reshard_after_forward": load.zero == 2 and "never",
        "parallelism.enable_async_tensor_parallel": layout.tp_overlap and layout.tp > 1,
        "activation_checkpoint.mode": layout.recompute,
        "activation_checkpoint.selective_ac_option": layout.recompute == "selective" and "op",
        "training.seq_len": load.seq_len,
        "training.local_batch_size": load.micro_batch,
        "training.global_batch_size": load.global_batch,
        "training.mixed_precision_param": load.precision == "fp32" and "float32",
        "model.converters": load.precision == "fp8" and "quantize.linear.float8",
        "compile.enable": load.compiled,
    }
