"""Starts DeepSpeed: its import, its config, and the model and optimizer that it is given."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from seatrial.backends.kernels.plain import DTYPES, Kernels
from seatrial.distributed.mesh import Mesh
from seatrial.model.decoder import Decoder
from seatrial.model.parameters import local_parameters
from seatrial.training.job import TrainJob


@cache
def import_deepspeed() -> Any:
    """DeepSpeed, initialised on the process group that this rank has joined."""
    deepspeed = load_deepspeed()
    deepspeed.init_distributed()
    return deepspeed


@cache
def load_deepspeed() -> Any:
    """Imports DeepSpeed with its JIT op builds and its slow optional imports turned off."""
    # It imports these if it can, for features that we do not use, at a cost of seconds a rank.
    hidden = [name for name in ("mlflow", "transformers") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import deepspeed
    finally:
        for name in hidden:
            del sys.modules[name]
    # ZeRO imports these for an optimizer that is not ours, which loads all of torch's compiler.
    _stand_in("deepspeed.runtime.zero.muon.muon_optimizer", MuonWithAuxAdam=type("Muon", (), {}))
    _stand_in("deepspeed.runtime.zero.muon.original_muon", muon_update=None)
    # Else it runs a compiler to ask which ops it could build, and then spends a minute on one. A
    # killed build leaves a lock that hangs the next.
    deepspeed.ops.__compatible_ops__ = {}
    # It refuses fp16 on a device that is merely slow at it. Our backends say what they offer.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    _keep_zero_for_fp32_gradients(deepspeed.runtime.engine)
    return deepspeed


def _keep_zero_for_fp32_gradients(module: Any) -> None:
    """For those, bf16 ZeRO-1 would get another optimizer, which cannot overlap or drop a step."""
    choose = module.DeepSpeedEngine._do_optimizer_sanity_check

    def chosen(engine: Any, optimizer: object) -> str:
        kind = choose(engine, optimizer)
        return module.ZERO_OPTIMIZATION if engine.zero_optimization() else kind

    module.DeepSpeedEngine._do_optimizer_sanity_check = chosen


def _stand_in(name: str, **members: object) -> None:
    vars(module := ModuleType(name)).update(members)
    sys.modules.setdefault(name, module)


def deepspeed_config(job: TrainJob, device: torch.device) -> dict[str, Any]:
    layout = job.layout
    zero = layout.zero_stage(job.precision)
    # A bucket is allocated in full, however small the model.
    wanted = round(layout.bucket_mib * 2**20 / DTYPES[job.precision].itemsize)
    bucket = max(2, min(job.shape.params, wanted)) // 2 * 2
    optimization: dict[str, Any] = {
        "stage": zero,
        "overlap_comm": bool(layout.overlap),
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
        "train_batch_size": job.global_batch * layout.sequence_ranks,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        # Unless told, it clips at 1.0. Without ZeRO we clip, because its norm misses weights.
        "gradient_clipping": job.optimizer.clip if zero else 0.0,
        "zero_optimization": optimization,
        "zero_force_ds_cpu_optimizer": False,  # that optimizer needs a compiler
        "zero_allow_untested_optimizer": True,  # a backend's own, which has passed our check
        "data_types": {"grad_accum_dtype": "fp32" if job.accumulates else None},
        "bf16": {"enabled": DTYPES[job.precision] == torch.bfloat16},
        "fp16": {"enabled": job.precision == "fp16"},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},
    }


def build_model(job: TrainJob, mesh: Mesh, device: torch.device, kernels: Kernels) -> Decoder:
    """This rank's part of the model. Its weights are zero until `engine_state.py` sets them."""
    dtype = DTYPES[job.precision]
    if job.layout.zero == 3:
        # Each module is split as soon as it is made, so no rank ever holds the whole model.
        building: AbstractContextManager[object] = import_deepspeed().zero.Init(
            data_parallel_group=mesh.data.group,
            config_dict_or_path=deepspeed_config(job, device),
            dtype=dtype,
            mpu=_Groups(mesh),
        )
    else:
        building = nullcontext()
    with building:
        model = Decoder(job.shape, mesh.split, kernels)
    if job.layout.zero != 3:
        model.to(device, dtype)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.routing.start_bias(job.shape, device)
    return model


def start_engine(
    model: Decoder, job: TrainJob, mesh: Mesh, device: torch.device
) -> tuple[Any, torch.optim.AdamW]:
    deepspeed = import_deepspeed()
    module, groups = (_pipeline(model, mesh), None) if job.layout.pp > 1 else (model, _Groups(mesh))
    experts = _announce_experts(model, mesh) if job.layout.ep > 1 else None
    for local in local_parameters(model):
        # These decide which ranks count a weight in the gradient norm.
        vars(local.parameter).update(
            model_parallel=bool(local.shard), ds_pipe_replicated=local.is_copy
        )
    adam = _adamw(model, job, experts)
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=adam, mpu=groups, config=deepspeed_config(job, device)
    )
    if job.layout.data_ranks == 1 and not job.layout.zero_stage(job.precision):
        # It would copy every gradient twice, to average it over one rank.
        engine.enable_backward_allreduce = engine.pipeline_enable_backward_allreduce = False
    return engine, adam


class _Groups:
    """What DeepSpeed calls a model-parallel unit."""

    def __init__(self, mesh: Mesh) -> None:
        for kind, axis in (("data", mesh.data), ("model", mesh.split.tensor)):
            setattr(self, f"get_{kind}_parallel_rank", lambda axis=axis: axis.index)
            setattr(self, f"get_{kind}_parallel_world_size", lambda axis=axis: axis.size)
            setattr(self, f"get_{kind}_parallel_group", lambda axis=axis: axis.group)


def _pipeline(model: Decoder, mesh: Mesh) -> Any:
    """DeepSpeed sees one layer a stage, so that our balance and our weights' names hold."""
    deepspeed, split = import_deepspeed(), mesh.split
    pipeline = deepspeed.pipe.PipelineModule(
        layers=[model] * split.stage.size,
        topology=deepspeed.runtime.pipe.topology.PipeModelDataParallelTopology(
            num_pp=split.stage.size, num_mp=split.tensor.size, num_dp=mesh.data.size
        ),
        loss_fn=lambda features, targets: model.head(features, targets),
        partition_method="uniform",
    )
    if model.shape.is_tied:
        tied = [h.parameter for h in local_parameters(model) if h.name == "embed.weight"]
        pipeline.get_tied_weights_and_groups = lambda: [
            (_with_gradient(weight), mesh.ends.group) for weight in tied
        ]
    return pipeline


def _with_gradient(weight: Any) -> Any:
    """A pipeline sums a tied weight's `grad`, which is empty while ZeRO accumulates in fp32."""
    accumulated = getattr(weight, "grad_accum", None)
    return weight if accumulated is None else SimpleNamespace(grad=accumulated)


def _announce_experts(model: Decoder, mesh: Mesh) -> str:
    """Makes DeepSpeed reduce and partition each expert among only the ranks that hold it."""
    deepspeed = import_deepspeed()
    name = f"ep_size_{mesh.split.expert.size}"
    deepspeed.utils.groups._EXPERT_PARALLEL_GROUP[name] = mesh.split.expert.group
    deepspeed.utils.groups._EXPERT_DATA_PARALLEL_GROUP[name] = mesh.expert_data.group
    for local in local_parameters(model):
        if local.is_expert:
            vars(local.parameter).update(allreduce=False, group_name=name)

    class Marker(deepspeed.moe.layer.MoE):  # type: ignore[name-defined]
        """The engine looks for a module of this class."""

        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.num_experts = model.shape.experts

        def set_deepspeed_parallelism(self, *_: object) -> None:
            """The groups are ours, and made already."""

    model.add_module("expert_marker", Marker())
    return name


def _adamw(model: Decoder, job: TrainJob, experts: str | None) -> torch.optim.AdamW:
    # The backend's, because an AdamW named in DeepSpeed's config compiles another op.
    spec = job.optimizer
    groups: dict[str, dict[str, Any]] = {}
    for local in local_parameters(model):
        is_matrix = len(local.size) > 1
        name = experts if experts and local.is_expert else "matrices" if is_matrix else "vectors"
        new = {"name": name, "moe": name == experts, "weight_decay": spec.weight_decay * is_matrix}
        groups.setdefault(name, new | {"params": []})["params"].append(local.parameter)
    # Every stage must have its groups in one order: ZeRO reduces their norms across stages.
    ordered = [groups[name] for name in sorted(groups)]
    return model.kernels.optimizer(ordered, lr=job.lr, betas=(spec.beta1, spec.beta2))
