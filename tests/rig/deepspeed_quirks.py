"""Bare DeepSpeed on two real ranks: `python deepspeed_quirks.py RANK FOLDER`.

Each quirk returns True while it lasts, and its docstring names our workaround. Those that would
need a compiler, a minute or another CPU are read from DeepSpeed's source.
"""

import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

QUIRKS = []
deepspeed = None  # set in a rank


def quirk(function):
    QUIRKS.append(function)
    return function


def source(module, name):
    return inspect.getsource(getattr(import_module(f"deepspeed.{module}"), name))


def engine_of(model=None, zero=0, mpu=None, **config):
    torch.manual_seed(0)
    model = nn.Linear(3, 3) if model is None else model
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": zero}}
    adam = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=adam, mpu=mpu, config=config)[0]


def backward(engine, scale=1.0):
    engine.backward(engine(torch.ones(1, 3, dtype=engine.module.bias.dtype)).sum() * scale)
    return engine


def stepped(engine, scale=1.0):
    backward(engine, scale).step()
    return engine


def raises(work):
    try:
        work()
    except Exception:
        return True
    return False


def unit(sequence_ranks=None):
    """A model-parallel unit in which the two ranks share data, or else one sequence."""
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    both, groups = dist.new_group([0, 1]), {}
    axes = {"model": alone, "data": alone if sequence_ranks else both}
    axes |= {"sequence": both, "sequence_data": both} if sequence_ranks else {}
    for kind, group in axes.items():
        groups[f"get_{kind}_parallel_group"] = lambda group=group: group
        groups[f"get_{kind}_parallel_rank"] = group.rank
        groups[f"get_{kind}_parallel_world_size"] = group.size
    return SimpleNamespace(**groups)


def pipeline(layers=None, **config):
    torch.manual_seed(0)
    layers = layers or [nn.Linear(3, 3), nn.Linear(3, 3)]
    module = deepspeed.pipe.PipelineModule(
        layers, num_stages=2, loss_fn=lambda out, _: out.sum(), partition_method="uniform"
    )
    return engine_of(module, **config)


@quirk
def it_imports_mlflow_and_transformers():
    """`load_deepspeed` hides them."""
    return bool({"mlflow", "transformers"} & sys.modules.keys())


@quirk
def it_builds_its_shared_memory_op_unasked():
    """`load_deepspeed` lists no op as compatible."""
    is_built = "build_shm_op()" in source("comm.torch", "TorchBackend")
    return is_built and "__compatible_ops__" in source("comm.torch", "build_shm_op")


@quirk
def it_refuses_fp16_on_a_cpu_that_is_slow_at_it():
    """`load_deepspeed` replaces `is_fp16_supported`."""
    asks = "is_fp16_supported" in source("runtime.engine", "DeepSpeedEngine")
    return asks and "_is_mkldnn_fp16_supported" in source(
        "accelerator.cpu_accelerator", "CPU_Accelerator"
    )


@quirk
def it_looks_for_mpi_without_rank_variables():
    """The worker sets `RANK` and the like, even for one rank."""
    return inspect.signature(deepspeed.init_distributed).parameters["auto_mpi_discovery"].default


@quirk
def it_keeps_the_collectives_that_it_first_finds():
    """`watch_collectives` is called before DeepSpeed starts."""
    return deepspeed.comm.comm.cdb.all_gather_function is dist.all_gather_into_tensor


@quirk
def zero_imports_muon_for_any_optimizer():
    """`load_deepspeed` puts stand-ins in its place."""
    engine_of(zero=1)
    return "deepspeed.runtime.zero.muon.original_muon" in sys.modules


@quirk
def a_misspelt_key_is_accepted():
    """`deepspeed_config` generates the whole config."""
    return not raises(lambda: engine_of(gradient_cliping=1.0))


@quirk
def it_clips_unless_told_not_to():
    """`deepspeed_config` always sets `gradient_clipping`."""
    return engine_of().gradient_clipping() == 1.0


@quirk
def its_own_adamw_is_a_compiled_op():
    """`_adamw` is torch's, and `zero_force_ds_cpu_optimizer` is off."""
    is_forced = engine_of().zero_force_ds_cpu_optimizer()
    return is_forced and ".load()" in source("ops.adam.fused_adam", "FusedAdam")


@quirk
def without_zero_the_gradient_norm_is_thrown_away():
    """`Engine._clip` finds it."""
    return stepped(engine_of()).get_global_grad_norm() is None


@quirk
def a_pipeline_without_zero_clips_by_a_wrong_norm():
    """`Engine._clip` clips instead. Clipped to 0.001, the whole gradient should be that long."""
    engine, square = pipeline(gradient_clipping=1e-3), torch.zeros(())
    engine.optimizer.step = lambda: square.add_(
        sum(weight.grad.square().sum() for weight in engine.module.parameters())
    )
    engine.train_batch(iter([(torch.ones(1, 3), torch.ones(1))]))
    dist.all_reduce(square)
    return abs(square.sqrt().item() / 1e-3 - 1) > 0.01


@quirk
def a_pipeline_evaluates_only_whole_batches():
    """`Engine.summed_loss` passes activations on itself."""
    return "micro_batches" in inspect.getsource(
        deepspeed.runtime.pipe.engine.PipelineEngine.eval_batch
    )


@quirk
def a_pipeline_renames_weights_by_their_layers_place():
    """`_pipeline` shows it one layer a stage, and ties the embedding itself."""
    return next(pipeline().module.named_parameters())[0] == f"{dist.get_rank()}.weight"


@quirk
def a_nan_reaches_the_weights():
    """`Engine` stands between DeepSpeed and its optimizer."""
    engines = engine_of(), engine_of(zero=1, bf16={"enabled": True})
    return any(stepped(one, float("nan")).module.bias.isnan().any() for one in engines)


@quirk
def bf16_without_zero_has_no_fp32_weights():
    """`check_layout` refuses half precision under ZeRO-0."""
    engine = stepped(engine_of(bf16={"enabled": True}))
    return not hasattr(engine.optimizer, "fp32_groups_flat_partition")


@quirk
def sequence_ranks_gradients_are_summed():
    """`deepspeed_config` gives them to it as data ranks. Each rank's own gradient is 1."""
    return backward(engine_of(mpu=unit(sequence_ranks=2))).module.bias.grad[0].item() == 2


@quirk
def its_groups_outlive_an_engine():
    """`Engine.close` clears them."""
    engine_of(mpu=unit()).destroy()
    return deepspeed.utils.groups.mpu is not None


@quirk
def it_averages_gradients_over_a_single_rank():
    """`start_engine` turns that off."""
    swapped = {"data": "model", "model": "data"}
    groups = {
        "_".join(swapped.get(word, word) for word in name.split("_")): getter
        for name, getter in vars(unit()).items()
    }
    engine = engine_of(mpu=SimpleNamespace(**groups))
    with patch.object(engine, "flatten", wraps=engine.flatten) as flatten:
        backward(engine)
    return engine.dp_world_size == 1 and flatten.called


@quirk
def it_knows_experts_only_by_its_own_class():
    """`_announce_experts` adds a marker of that class."""
    model = nn.Linear(3, 3)
    vars(model.weight).update(allreduce=False, group_name="ep_size_2")
    with patch.dict(deepspeed.utils.groups._EXPERT_DATA_PARALLEL_GROUP, ep_size_2=dist.group.WORLD):
        return not engine_of(model).has_moe_layers


@quirk
def zero_3_leaves_small_models_unsplit():
    """`deepspeed_config` lowers `stage3_param_persistence_threshold`."""
    return engine_of(nn.Linear(64, 64), zero=3).module.weight.ds_persist


@quirk
def zero_3_hides_a_parameters_shape():
    """`LocalParameter.size` reads `ds_shape`."""
    return engine_of(zero=3).module.weight.shape != (3, 3)


@quirk
def zero_3_cannot_set_a_tensor_that_its_ranks_do_not_divide():
    """`_fragment` gives a view of each rank's own part."""
    weight = engine_of(zero=3).module.weight
    failed = raises(lambda: deepspeed.utils.safe_set_full_fp32_param(weight, torch.ones(3, 3)))
    dist.all_reduce(failures := torch.tensor(float(failed)))
    return failures.item() > 0


@quirk
def zero_has_no_moments_to_load_into_before_a_step():
    """`_start_adam` makes and links them."""
    return not engine_of(zero=1).optimizer.optimizer.state


@quirk
def fp32_gradients_get_bf16_zero_1_another_optimizer():
    """`_keep_zero_for_fp32_gradients` keeps ZeRO's own."""
    engine = engine_of(zero=1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    return type(engine.optimizer).__name__ == "BF16_Optimizer"


@quirk
def a_pipeline_misses_a_tied_weights_fp32_gradient():
    """`_with_gradient` shows it where the pipeline looks."""
    engine = import_module("deepspeed.runtime.pipe.engine").PipelineEngine
    return "grad_accum" not in inspect.getsource(engine._exec_reduce_tied_grads)


@quirk
def its_checkpoints_are_unpickled():
    """`engine_state.py` and `checkpoint/` go around them."""
    module = "runtime.checkpoint_engine.torch_checkpoint_engine"
    return "weights_only=False" in source(module, "TorchCheckpointEngine")


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    os.environ.update(RANK=sys.argv[1], LOCAL_RANK=sys.argv[1], WORLD_SIZE="2")
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    deepspeed = import_module("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    found = {}
    for one in QUIRKS:
        try:
            found[one.__name__] = one()
        except Exception as error:  # it fails its own test, and no other
            found[one.__name__] = repr(error)
        deepspeed.utils.groups.mpu = None
    if dist.get_rank() == 0:
        (folder / "found.json").write_text(json.dumps(found))
    dist.barrier()
    os._exit(0)
