"""Refuses bad input before any server starts or any work is done."""

import platform
from pathlib import Path

from seatrial.backends.profiles import find_profile
from seatrial.backends.registry import find_hardware, load_backend
from seatrial.checkpoint.durable import check_durable
from seatrial.checkpoint.manifest import CheckpointSpec
from seatrial.core.errors import BadInput
from seatrial.core.spec import changed
from seatrial.core.writing import check_writable
from seatrial.distributed.layout import Layout
from seatrial.evaluation.graph import read_triples
from seatrial.launch.placement import check_can_lend, placement
from seatrial.launch.slurm import check_slurm
from seatrial.stages.data.stage import check_data
from seatrial.stages.drill import kinds_for
from seatrial.stages.evaluate import find_model, load_exam, origin_of
from seatrial.stages.pilot.variants import arm_shape, pilot_sizes, section
from seatrial.stages.posttrain.stage import check_posttraining
from seatrial.stages.scaling.stage import check_scaling
from seatrial.stages.screen.stage import scope_of
from seatrial.stages.speedup import variants
from seatrial.stages.train.failures import check_failures
from seatrial.stages.train.setup import check_training, precision_for
from seatrial.trial.continuing import check_init
from seatrial.trial.inputs import (
    doctor_ranks,
    exam_probes,
    possible_shapes,
    posttrain_setup,
    vocab_of,
)
from seatrial.trial.planning import emulated_estimate
from seatrial.trial.sizing import check_size
from seatrial.trial.spec import Request, TrialSpec


def check_request(request: Request) -> None:
    spec, stages = request.spec, request.stages
    if not stages:
        raise BadInput("Every stage is switched off. Switch one on.")
    load_backend(spec.backend.name)
    if stages != ("data",):
        check_placement(request)
    if spec.cluster.is_this_machine or spec.launcher.name == "external":
        find_hardware(spec.backend.name)
    elif spec.launcher.name == "slurm":
        check_slurm()
    for key, folder in {"home": spec.home, "out": request.out}.items():
        check_writable(folder, key)
        if isinstance(corpus := spec.data.path, Path) and folder.resolve().is_relative_to(
            corpus.resolve()
        ):
            raise BadInput(
                "{}={} lies inside data.path, so a run's own files would be read as documents. "
                "Set {} to a folder outside it.",
                key,
                folder,
                key,
            )
    if spec.device.name:
        find_profile(spec.device.name)
    if {"plan", "train"} & set(stages):
        check_failures(spec.projection)
    if "speedup" in stages and spec.cluster.capabilities.emulates:
        raise BadInput("backend={} has no speed of its own. Set backend=cpu.", spec.backend.name)
    if request.trains and spec.train.init:
        check_init(spec)
    if request.trains and spec.data.image_size != spec.model.image_size:
        raise BadInput("data.image_size must be model.image_size. Drop it.")
    if request.trains and spec.model.image_size:
        _check_pictures(request)
    if request.trains:
        check_size(request)
        _check_layouts(request)
    if spec.launcher.exclude:
        _check_exclude(spec)
    if "screen" in stages:
        scope_of(spec.screen, spec.cluster, precision_for(spec.train, spec.cluster))
    if "doctor" in stages:
        spec.cluster.nodes_for(doctor_ranks(request))
    if "posttrain" in stages:
        _check_posttraining(request)
    if {"train", "posttrain"} & set(stages):
        _check_tiers(spec.checkpoint)
    if "train" in stages and not spec.train.export:
        _check_none_needs_the_model(request)
    if request.command == "drill":
        kinds_for(spec.drill, spec.parallel, spec.faults, spec.train.mask_documents)
    if "scaling" in stages:
        check_scaling(spec.scaling, spec.model, spec.train, vocab_of(spec))
    if "pilot" in stages:
        _check_arms(request)
    if "data" in stages:
        check_data(spec.data)
        exam_probes(spec)
    if "eval" in stages:
        _check_eval(request)
    if request.trains and spec.examines_in_training:
        _check_exam_in_training(spec)


def check_placement(request: Request) -> None:
    """A command that was started on several nodes must use them all, and never train alone."""
    spec, found = request.spec, placement()
    if spec.launcher.name != "external":
        if not found or found.is_alone or (found.leads and not spec.cluster.is_this_machine):
            return
        is_meant = spec.launcher.name == "local" and request.user_set("launcher")
        if not (found.may_be_separate and is_meant):
            raise BadInput(
                "{} makes this one of several processes, and each would work alone. Set "
                "launcher=external to join them, or unset {}.",
                found.evidence,
                found.variables[-1 if len(found.variables) < 3 else 1],
            )
        return
    if not found:
        raise BadInput(
            "launcher=external finds no RANK and WORLD_SIZE. Start the command with torchrun or "
            "an operator, or set launcher=local."
        )
    check_can_lend(found)
    if not (found.nodes or "launcher.nodes" in request.typed_keys):
        raise BadInput(
            "{} does not say how many pods there are. Set launcher.nodes.", found.evidence
        )
    if spec.multirun.parallel > 1:
        raise BadInput("launcher=external runs one job at a time. Set multirun.parallel=1.")
    may_leave_idle = spec.plan.choose or spec.workload.is_twin
    if {"train", "posttrain"} & set(request.stages) and not may_leave_idle:
        started = spec.cluster.offered_nodes * found.processes_a_node
        ranks = spec.parallel.ranks
        if ranks < started or spec.cluster.nodes_for(ranks) < spec.cluster.offered_nodes:
            raise BadInput(
                "The layout's {} ranks would leave idle some of what {} has started. Raise "
                "parallel.dp, or leave it out.",
                ranks,
                found.evidence,
            )


def _check_exclude(spec: TrialSpec) -> None:
    if spec.launcher.name == "external":
        raise BadInput(
            "launcher=external does not choose its nodes. Give launcher.exclude's hosts to what "
            "starts the job."
        )
    if spec.cluster.is_this_machine and platform.node() in spec.launcher.exclude:
        raise BadInput("launcher.exclude names this machine. Run on another, or drop it.")


def _check_none_needs_the_model(request: Request) -> None:
    named = {"posttrain": request.spec.posttrain.model, "eval": request.spec.eval.model}
    if (stage := next((one for one in named if one in request.stages), None)) and not named[stage]:
        raise BadInput(
            "train.export=false leaves no model for the {} stage. Set train.export=true.", stage
        )


def _check_pictures(request: Request) -> None:
    spec = request.spec
    for_text = {
        f"{stage}.enabled": stage in request.stages for stage in ("scaling", "pilot", "posttrain")
    }
    for_text |= {"eval.enabled": "eval" in request.stages, "eval.every": bool(spec.eval.every)}
    for_text |= {
        "train.mix": bool(spec.train.mix),
        "train.mask_documents": spec.train.mask_documents,
    }
    for key in (key for key, is_set in for_text.items() if is_set):
        raise BadInput("{} is for models of text alone, and this one reads pictures. Drop it.", key)


def _check_tiers(spec: CheckpointSpec) -> None:
    if spec.per_node and not (spec.local and spec.durable):
        raise BadInput(
            "checkpoint.per_node=true needs a folder on each node, and copies that outlive a lost "
            "one. Set checkpoint.local and checkpoint.durable."
        )
    if spec.local and not spec.per_node:
        check_writable(spec.local, "checkpoint.local")
    if spec.durable:
        check_durable(spec.durable)


def _check_layouts(request: Request) -> None:
    """Checks the layout for every model size that the sweep might choose."""
    spec = request.spec
    runs = [] if spec.plan.choose and "plan" in request.stages else [(spec.train, spec.parallel)]
    if not runs and spec.plan.devices:
        spec.cluster.nodes_for(spec.plan.devices, spec.parallel.tp)
    if "speedup" in request.stages:
        runs = [run[1:] for run in variants(spec.speedup, spec.train, spec.parallel)]
    for shape in possible_shapes(spec):
        for train, layout in runs:
            check_training(shape, train, layout, spec.cluster)
            if spec.cluster.capabilities.emulates:
                emulated_estimate(spec, shape, layout, train)


def _check_posttraining(request: Request) -> None:
    spec = request.spec
    if not spec.posttrain.model and ("train" not in request.stages or spec.data.is_bare_tokens):
        raise BadInput(
            "Post-training needs a model with a tokenizer, and this trial trains none. "
            "Set posttrain.model."
        )
    check_posttraining(spec.posttrain, posttrain_setup(spec))
    if request.examines_posttraining:
        _check_exam(spec)


def _check_exam(spec: TrialSpec) -> None:
    load_exam(spec.eval, spec.store, spec.data.seed)
    spec.cluster.nodes_for(spec.eval.ranks or spec.parallel.ranks)
    if spec.eval.graph:
        read_triples(spec.eval.graph)


def _check_arms(request: Request) -> None:
    spec = request.spec
    for arm in (arm for arm in request.arms if not arm.is_shipped):
        try:
            for rung in pilot_sizes(
                spec.pilot, spec.scaling, spec.model, spec.train, vocab_of(spec)
            ):
                shape = arm_shape(
                    arm.changes, spec.model, spec.train, rung.shape.hidden, rung.shape.vocab
                )
                check_training(shape, spec.train, Layout(), spec.cluster)
            precision_for(changed(spec.train, section(arm.changes, "train")), spec.cluster)
            if changes := section(arm.changes, "data"):
                check_data(changed(spec.data, changes))
        except BadInput as error:
            raise BadInput("The ablation {} cannot run: {}", arm.name, error) from None


def _check_exam_in_training(spec: TrialSpec) -> None:
    exam = load_exam(spec.eval, spec.store, spec.data.seed)
    if spec.data.is_bare_tokens or spec.eval.chat:
        raise BadInput(
            "A model in training has no chat template, and on data={} no tokenizer. "
            "Set eval.every=0 pilot.rank_by=loss, or change those.",
            spec.data.source if spec.data.is_bare_tokens else "random",
        )
    has_cloze = isinstance(exam, list) and exam[0].questions[0].answer and spec.eval.prompting.cloze
    if spec.pilot.rank_by != "loss" and not has_cloze:
        raise BadInput(
            "pilot.rank_by={} needs a multiple-choice split with answers, and eval.cloze=true.",
            spec.pilot.rank_by,
        )


def _check_eval(request: Request) -> None:
    spec = request.spec
    _check_exam(spec)
    if spec.eval.endpoint:
        return
    if spec.eval.model:
        origin_of(find_model(spec.eval.model, spec.eval.step), spec.eval.model)
    elif "posttrain" in request.stages and not spec.eval.step:
        return
    elif spec.eval.chat or spec.eval.step:
        raise BadInput("eval.chat and eval.step are for a model that eval.model names. Set it.")
    elif "train" not in request.stages:
        raise BadInput(
            "eval.model is not set. Give a Hugging Face folder or name, or a run's folder."
        )
    elif spec.data.is_bare_tokens:
        raise BadInput(
            "A model trained on data={} has no tokenizer and cannot sit an exam. "
            "Set eval.enabled=false.",
            spec.data.source,
        )
