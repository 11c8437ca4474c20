"""Runs post-training's jobs on the cluster: a phase of training, or inference."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile
from seatrial.checkpoint.manifest import CheckpointSpec, Export
from seatrial.checkpoint.tiers import settled_tiers
from seatrial.core.errors import Diverged
from seatrial.core.events import Event, Scored
from seatrial.core.messages import edited, message_of, tr
from seatrial.core.results import Findings
from seatrial.core.store import key_of
from seatrial.core.updates import Measured, PointEnded, PointStarted, Progress, Sink, Update
from seatrial.core.writing import sha256_of, write_records
from seatrial.distributed.layout import Layout, divisors, micro_batch_for
from seatrial.health.faults import FaultSpec
from seatrial.launch.job_file import AskJob
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import run_jobs
from seatrial.model.config import shape_in
from seatrial.stages.evaluate import weights_hash
from seatrial.stages.posttrain.spec import PhaseSpec, PosttrainSpec, SamplingSpec, SynthesisSpec
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.train.setup import check_training, precision_for, usual_lr
from seatrial.stages.train.spec import EnergySpec, TrainSpec
from seatrial.stages.train.stage import train_model
from seatrial.training.dataset import Answer, Example, Text
from seatrial.training.job import KERNELS_FILE, TrainJob, Tuning

_USUAL_RATE_OVER = {"sft": 10, "reward": 20, "dpo": 100}
_DEMO_EPOCHS = {"sft": 8, "reward": 3, "dpo": 1}
_TOKENS_A_PASS = 1024
_MOST_VALIDATED = 512


@dataclass(frozen=True)
class PosttrainSetup:
    """Where and how the trial trains."""

    cluster: Cluster
    layout: Layout
    train: TrainSpec
    checkpoint: CheckpointSpec
    faults: FaultSpec
    energy: EnergySpec
    seed: int
    profile: DeviceProfile | None = None

    @property
    def tuning_layout(self) -> Layout:
        """Uneven texts suit neither a pipeline nor split sequences, so those ranks take data."""
        layout = self.layout
        recompute = layout.recompute if isinstance(layout.recompute, str) else "full"
        changes = {"dp": layout.data_ranks * layout.pp, "pp": 1, "sp": 1, "cp": 1}
        changes["tp_overlap"] = False
        return layout.model_copy(update=changes | {"recompute": recompute})


def check_setup(spec: PosttrainSpec, setup: PosttrainSetup, model: Path) -> int:
    """Refuses a layout that cannot train the model. Gives the most tokens of a conversation."""
    shape, context = shape_in(model)
    sizes = {"seq_len": min(spec.seq_len, context), "global_batch": spec.global_batch}
    train = setup.train.model_copy(update=sizes | {"micro_batch": spec.micro_batch})
    check_training(shape, train, setup.tuning_layout, setup.cluster)
    return train.seq_len


@dataclass(frozen=True)
class JobRunner:
    spec: PosttrainSpec
    setup: PosttrainSetup
    tokenizer: Path
    seq_len: int
    out: Path
    sink: Sink

    def ask(self, label: str, model: Path, texts: Sequence[Text], **how: object) -> list[Answer]:
        """Answers that an earlier attempt left are kept."""
        precision = precision_for(self.setup.train, self.setup.cluster)
        key = key_of(weights_hash(model), [text.model_dump() for text in texts], how, precision)
        folder = self.out.absolute() / "answers" / key
        places = {"model": model.absolute(), "texts": folder / "texts.jsonl", "answers": folder}
        sizes = {"size": len(texts), "precision": precision, "ranks": self.setup.layout.ranks}
        job = AskJob.model_validate({**places, **sizes, **how})

        def listen(event: Event) -> None:
            if isinstance(event, Scored):
                self.sink(Progress(label, event.done, event.total))

        if not all(file.exists() for file in job.parts):
            write_records(job.texts, texts)
            self.sink(Progress(label, 0, 0))
            run_jobs([job], self.setup.cluster, folder, listen)
        lines = (line for file in job.parts for line in file.read_bytes().splitlines())
        answers = [*map(Answer.model_validate_json, lines)]
        if not all(math.isfinite(one.score + sum(one.choices)) for one in answers):
            raise Diverged("The model in {} gives NaN. Its weights are damaged or diverged.", model)
        return answers

    def scores(self, label: str, model: Path, texts: Sequence[Text]) -> list[float]:
        return [answer.score for answer in self.ask(label, model, texts)]

    def sample(
        self,
        label: str,
        model: Path,
        prompts: Iterable[Sequence[int]],
        chat: Chat,
        spec: SamplingSpec | SynthesisSpec,
        replies: int = 1,
    ) -> list[list[list[int]]]:
        """The tokens of each prompt's replies. One that was finished has its end mark."""
        how = spec.model_dump(include={"max_new_tokens", "temperature"})
        how |= {"samples": replies, "ends": sorted(chat.ends), "context": chat.seq_len}
        texts = [Text(tokens=[*prompt]) for prompt in prompts]
        return [one.samples for one in self.ask(label, model, texts, seed=self.setup.seed, **how)]

    def train(
        self,
        name: str,
        phase: PhaseSpec,
        tuning: Tuning,
        start: Path,
        examples: tuple[Sequence[Example], Sequence[Example]],
    ) -> tuple[Path, Findings]:
        """On the first examples, validated on the second. It is a child run, and it resumes."""
        out, setup = self.out.absolute() / name, self.setup
        write_records(out / "lessons/train.jsonl", examples[0])
        write_records(
            out / "lessons/val.jsonl", examples[1][:: math.ceil(len(examples[1]) / _MOST_VALIDATED)]
        )
        job = self._job(phase, tuning, start, examples[0], out)
        self.sink(PointStarted(name, {"steps": job.steps, "lr": job.lr, **tuning.model_dump()}))

        def as_child(update: Update) -> None:
            if isinstance(update, Progress):
                update = replace(update, label=tr("{}: {}", name, tr(update.label)))
            self.sink(replace(update, point=name) if isinstance(update, Measured) else update)

        try:
            found = train_model(job, setup.cluster, out, as_child, setup.energy)
        except Diverged as error:
            self.sink(PointEnded(name, "diverged", reused=False))
            key = f"posttrain.{tuning.objective.replace('sft', 'tune')}.lr"
            why = edited(message_of(error), lambda text: text.replace("train.lr", key))
            raise Diverged("{}: {}", name, why) from None
        self.sink(PointEnded(name, "ok", False, {**found.measured, **found.emulated}))
        renamed = Findings(environment=found.environment)
        for host, part in product(("", "host/"), ("train/", "stability/", "energy/")):
            renamed |= found.within(host + part, f"{host}posttrain/{name}/")
        return out / "model", renamed

    def _job(
        self, phase: PhaseSpec, tuning: Tuning, start: Path, examples: Sequence[Example], out: Path
    ) -> TrainJob:
        spec, setup, layout = self.spec, self.setup, self.setup.tuning_layout
        # Without a capacity, a text's score does not depend on its padding.
        own = {"is_scorer": tuning.objective == "reward", "capacity": None}
        shape = shape_in(start)[0].model_copy(update=own)
        epochs = phase.epochs or (_DEMO_EPOCHS[tuning.objective] if spec.is_demo else 1)
        steps = phase.steps or math.ceil(epochs * len(examples) / spec.global_batch)
        longest = max(len(text.tokens) * len(one.texts) for one in examples for text in one.texts)
        share = micro_batch_for(layout, spec.global_batch, spec.micro_batch)
        fitting = [size for size in divisors(share) if size * longest <= _TOKENS_A_PASS]
        taken = sha256_of(out / "lessons/train.jsonl")
        settings = spec.model_dump(mode="json", exclude=spec.unused_sections | {"strict"})
        trained = (str(out), weights_hash(start), taken, settings, setup.seed)
        precision = precision_for(setup.train, setup.cluster)
        is_host = setup.cluster.capabilities.ranks_share_device
        is_trial = out.name.startswith(("learnability", "probe_"))
        return TrainJob(
            name=out.name,
            tokens=out / "lessons",
            shape=shape,
            seed=setup.seed,
            steps=steps,
            seq_len=self.seq_len,
            global_batch=spec.global_batch,
            micro_batch=spec.micro_batch or max(fitting, default=1),
            lr=phase.lr or usual_lr(shape.hidden) / _USUAL_RATE_OVER[tuning.objective],
            optimizer=setup.train.optimizer.model_copy(update={"weight_decay": 0.0}),
            precision=precision,
            layout=layout.with_usual_overlap(precision, is_host),
            kernels=setup.train.kernels,
            kernels_file=out / KERNELS_FILE,
            val_sequences=_MOST_VALIDATED,
            val_every=math.ceil(steps / spec.validations),
            start=start.absolute(),
            tuning=tuning,
            measure_peak=not (setup.cluster.capabilities.emulates or is_trial),
            profiled_device=setup.profile,
            checkpointing=settled_tiers(setup.checkpoint, f"run-{key_of(*trained)}", out),
            export=Export(
                folder=out / "model",
                tokenizer=self.tokenizer.absolute(),
                keeps_best=out.name in ("sft", "reward"),
            ),
            faults=setup.faults,
        )
