"""Runs post-training's jobs on the cluster: a phase of training, or questions to a model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from seatrial.core.errors import Diverged
from seatrial.core.events import Event, Scored
from seatrial.core.files import sha256_of, write_records
from seatrial.core.jobs import AskJob, Export, TrainJob
from seatrial.core.layout_rules import divisors, micro_batch_for
from seatrial.core.lessons import Answer, Lesson, Text, Tuning
from seatrial.core.model_config import shape_in
from seatrial.core.results import Findings
from seatrial.core.store import key_of
from seatrial.core.updates import Measured, PointEnded, PointStarted, Progress, Sink, Update
from seatrial.launch.attempt import run_jobs
from seatrial.stages.evaluate.models import weights_hash
from seatrial.stages.posttrain.site import Site
from seatrial.stages.posttrain.spec import PhaseSpec, PosttrainSpec, SamplingSpec, SynthesisSpec
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.train.ladder import usual_lr
from seatrial.stages.train.setup import precision_for
from seatrial.stages.train.stage import train_model
from seatrial.stages.train.tiers import settled_tiers

_USUAL_RATE_OVER = {"sft": 10, "reward": 20, "dpo": 100}
_DEMO_EPOCHS = {"sft": 8, "reward": 3, "dpo": 1}
_TOKENS_A_PASS = 1024
_MOST_VALIDATED = 512


@dataclass(frozen=True)
class Workshop:
    spec: PosttrainSpec
    site: Site
    tokenizer: Path
    seq_len: int
    out: Path
    sink: Sink

    def ask(self, label: str, model: Path, texts: Sequence[Text], **how: object) -> list[Answer]:
        """Answers that an earlier attempt left are kept."""
        precision = precision_for(self.site.train, self.site.cluster)
        key = key_of(weights_hash(model), [text.model_dump() for text in texts], how, precision)
        folder = self.out.absolute() / "answers" / key
        places = {"model": model.absolute(), "texts": folder / "texts.jsonl", "answers": folder}
        sizes = {"size": len(texts), "precision": precision, "ranks": self.site.layout.ranks}
        job = AskJob.model_validate({**places, **sizes, **how})

        def listen(event: Event) -> None:
            if isinstance(event, Scored):
                self.sink(Progress(label, event.done, event.total))

        if not all(file.exists() for file in job.parts):
            write_records(job.texts, texts)
            self.sink(Progress(label, 0, 0))
            run_jobs([job], self.site.cluster, folder, listen)
        lines = (line for file in job.parts for line in file.read_bytes().splitlines())
        answers = [*map(Answer.model_validate_json, lines)]
        if not all(math.isfinite(answer.score) for answer in answers):
            raise Diverged(f"The model in {model} gives NaN. Its weights are damaged or diverged.")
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
        return [one.samples for one in self.ask(label, model, texts, seed=self.site.seed, **how)]

    def train(
        self,
        name: str,
        phase: PhaseSpec,
        tuning: Tuning,
        start: Path,
        lessons: tuple[Sequence[Lesson], Sequence[Lesson]],
    ) -> tuple[Path, Findings]:
        """On the first lessons, validated on the second. It is a child run, and it resumes."""
        out, site = self.out.absolute() / name, self.site
        write_records(out / "lessons/train.jsonl", lessons[0])
        write_records(
            out / "lessons/val.jsonl", lessons[1][:: math.ceil(len(lessons[1]) / _MOST_VALIDATED)]
        )
        job = self._job(phase, tuning, start, lessons[0], out)
        self.sink(PointStarted(name, {"steps": job.steps, "lr": job.lr, **tuning.model_dump()}))

        def as_child(update: Update) -> None:
            if isinstance(update, Progress):
                update = replace(update, label=f"{name}: {update.label}")
            self.sink(replace(update, point=name) if isinstance(update, Measured) else update)

        try:
            found = train_model(job, site.cluster, out, as_child, site.energy)
        except Diverged as error:
            self.sink(PointEnded(name, "diverged", reused=False))
            key = f"posttrain.{tuning.objective.replace('sft', 'tune')}.lr"
            raise Diverged(f"{name}: {str(error).replace('train.lr', key)}") from None
        self.sink(PointEnded(name, "ok", False, {**found.measured, **found.emulated}))
        renamed = Findings(environment=found.environment)
        for host, part in product(("", "host/"), ("train/", "stability/", "energy/")):
            renamed |= found.within(host + part, f"{host}posttrain/{name}/")
        return out / "model", renamed

    def _job(
        self, phase: PhaseSpec, tuning: Tuning, start: Path, lessons: Sequence[Lesson], out: Path
    ) -> TrainJob:
        spec, site, layout = self.spec, self.site, self.site.tuning_layout
        # Without a capacity, a text's score does not depend on its padding.
        own = {"is_scorer": tuning.objective == "reward", "capacity": None}
        shape = shape_in(start)[0].model_copy(update=own)
        epochs = phase.epochs or (_DEMO_EPOCHS[tuning.objective] if spec.is_demo else 1)
        steps = phase.steps or math.ceil(epochs * len(lessons) / spec.global_batch)
        longest = max(len(text.tokens) * len(one.texts) for one in lessons for text in one.texts)
        share = micro_batch_for(layout, spec.global_batch, spec.micro_batch)
        fitting = [size for size in divisors(share) if size * longest <= _TOKENS_A_PASS]
        taught = sha256_of(out / "lessons/train.jsonl")
        trained = (str(out), weights_hash(start), taught, spec.model_dump(mode="json"), site.seed)
        return TrainJob(
            name=out.name,
            tokens=out / "lessons",
            shape=shape,
            seed=site.seed,
            steps=steps,
            seq_len=self.seq_len,
            global_batch=spec.global_batch,
            micro_batch=spec.micro_batch or max(fitting, default=1),
            lr=phase.lr or usual_lr(shape.hidden) / _USUAL_RATE_OVER[tuning.objective],
            optimizer=site.train.optimizer.model_copy(update={"weight_decay": 0.0}),
            precision=precision_for(site.train, site.cluster),
            layout=layout,
            val_sequences=_MOST_VALIDATED,
            val_every=math.ceil(steps / spec.validations),
            start=start.absolute(),
            tuning=tuning,
            measure_peak=not site.cluster.capabilities.emulates and out.name != "learnability",
            profiled_device=site.profile,
            checkpointing=settled_tiers(site.checkpoint, f"run-{key_of(*trained)}", out),
            export=Export(
                folder=out / "model",
                tokenizer=self.tokenizer.absolute(),
                keeps_best=out.name in ("sft", "reward"),
            ),
            faults=site.faults,
        )
