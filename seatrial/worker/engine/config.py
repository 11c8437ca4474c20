"""DeepSpeed's config. It is always generated, since DeepSpeed accepts a misspelt key."""

from typing import Any

import torch

from seatrial.core.jobs import TrainJob

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def deepspeed_config(job: TrainJob, device: torch.device) -> dict[str, Any]:
    layout = job.layout
    zero = layout.zero_stage(job.precision)
    # A bucket is allocated in full, however small the model.
    wanted = round(layout.bucket_mib * 2**20 / DTYPES[job.precision].itemsize)
    bucket = max(2, min(job.shape.params, wanted)) // 2 * 2
    optimization: dict[str, Any] = {
        "stage": zero,
        "overlap_comm": layout.overlap,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        # Smaller weights stay whole on every rank. The default would leave small models unsplit.
        "stage3_param_persistence_threshold": 4 * job.shape.hidden,
    }
    if layout.offload:
        optimization["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type != "cpu"}
    return {
        # Sequence ranks are given to it as data ranks. Told of them, it sums their gradients.
        "train_batch_size": job.global_batch * layout.sp,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        # Unless told, it clips at 1.0. Without ZeRO we clip, because its norm misses weights.
        "gradient_clipping": job.optimizer.clip if zero else 0.0,
        "zero_optimization": optimization,
        "zero_force_ds_cpu_optimizer": False,  # that optimizer needs a compiler
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},
    }
