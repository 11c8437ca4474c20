"""Builds a rank's part of the model, and tells DeepSpeed how it is split."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from seatrial.core.jobs import TrainJob
from seatrial.model.decoder import Decoder
from seatrial.worker.engine.config import DTYPES, deepspeed_config
from seatrial.worker.engine.library import import_deepspeed
from seatrial.worker.mesh import Mesh


def build_model(job: TrainJob, mesh: Mesh, device: torch.device) -> Decoder:
    """Its weights are zero until `state.py` sets them."""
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
        model = Decoder(job.shape, mesh.split)
    if job.layout.zero != 3:
        model.to(device, dtype)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


def start_engine(
    model: Decoder, job: TrainJob, mesh: Mesh, device: torch.device, fused: bool
) -> tuple[Any, torch.optim.AdamW]:
    deepspeed = import_deepspeed()
    module, groups = (_pipeline(model, mesh), None) if job.layout.pp > 1 else (model, _Groups(mesh))
    experts = _announce_experts(model, mesh) if job.layout.ep > 1 else None
    for held in model.held():
        # These decide which ranks count a weight in the gradient norm.
        vars(held.parameter).update(
            model_parallel=bool(held.shard), ds_pipe_replicated=held.is_copy
        )
    adam = _adamw(model, job, experts, fused)
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=adam, mpu=groups, config=deepspeed_config(job, device)
    )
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
        tied = [(h.parameter, mesh.ends.group) for h in model.held() if h.name == "embed.weight"]
        pipeline.get_tied_weights_and_groups = lambda: tied
    return pipeline


def _announce_experts(model: Decoder, mesh: Mesh) -> str:
    """Makes DeepSpeed reduce and partition each expert among only the ranks that hold it."""
    deepspeed = import_deepspeed()
    name = f"ep_size_{mesh.split.expert.size}"
    deepspeed.utils.groups._EXPERT_PARALLEL_GROUP[name] = mesh.split.expert.group
    deepspeed.utils.groups._EXPERT_DATA_PARALLEL_GROUP[name] = mesh.expert_data.group
    for held in model.held():
        if held.is_expert:
            vars(held.parameter).update(allreduce=False, group_name=name)

    class Marker(deepspeed.moe.layer.MoE):  # type: ignore[name-defined]
        """The engine looks for a module of this class."""

        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.num_experts = model.shape.experts

        def set_deepspeed_parallelism(self, *_: object) -> None:
            """The groups are ours, and made already."""

    model.add_module("expert_marker", Marker())
    return name


def _adamw(model: Decoder, job: TrainJob, experts: str | None, fused: bool) -> torch.optim.AdamW:
    # torch's own, because an AdamW named in DeepSpeed's config compiles another op.
    spec = job.optimizer
    groups: dict[str, dict[str, Any]] = {}
    for held in model.held():
        # Under ZeRO-3 a parameter has no shape of its own.
        is_matrix = len(getattr(held.parameter, "ds_shape", held.parameter.shape)) > 1
        name = experts if experts and held.is_expert else "matrices" if is_matrix else "vectors"
        new = {"name": name, "moe": name == experts, "weight_decay": spec.weight_decay * is_matrix}
        groups.setdefault(name, new | {"params": []})["params"].append(held.parameter)
    # Every stage must have its groups in one order: ZeRO reduces their norms across stages.
    ordered = [groups[name] for name in sorted(groups)]
    return torch.optim.AdamW(ordered, lr=job.lr, betas=(spec.beta1, spec.beta2), fused=fused)
