"""Selection by ability beside random draws, and a small model's sorting, on oaast_sft_zh.json."""

import argparse
import json
import random
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

from seatrial.compose import compose
from seatrial.core.updates import ignore
from seatrial.files.audit import Audit
from seatrial.launch.nodes import kept_warm
from seatrial.stages.posttrain.abilities import (
    Candidate,
    among,
    candidates_of,
    examples_of,
    scores_of,
    select,
)
from seatrial.stages.posttrain.categories import ABILITIES, Category, Label, opening, sort_questions
from seatrial.stages.posttrain.conversations import read_instructions
from seatrial.stages.posttrain.labeller import Labeller
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.stage import starting_model
from seatrial.stages.posttrain.templating import Chat
from seatrial.training.job import Tuning
from seatrial.trial.inputs import posttrain_setup

# Model-labelled, by a large model: the ability of each of the file's opening questions, in order.
INITIALS = (
    "ccuulcluuclcuucuclullllllclcuucuuucclcuuuclcuccuuucuuccccuccllcccccccclucccclucccuccccluuucl"
    "uclculcuuucclcllucccucuuuuuucucccculuucuuuucuuccucucucucluccccucllculculcculuccucllccccccluc"
    "ccuuuccucccuccucculclluccuccllccuccuccccclccucccluucccccuuclccucllccucuccluuccccuuccclccullu"
    "uuuuclucclccullcclcucccccucululcuclcluculcccccccluculucccccccuclcccucclclccccuucculcullcc"
)
SETTINGS = (
    *("posttrain.model=HuggingFaceTB/SmolLM2-135M", "train.precision=bf16", "parallel.dp=1"),
    "posttrain.labeller.model=HuggingFaceTB/SmolLM2-135M-Instruct",
    *("posttrain.seq_len=256", "posttrain.global_batch=4"),
    *("posttrain.val_share=0.4", "posttrain.abilities.share=0.25", "posttrain.validations=1"),
    *("checkpoint.final=false", "train.optimizer.decay=0"),  # else the last step is idle
)
SIZES = {"pool": 96, "guide": 32, "test": 48}


def reference(file: Path) -> dict[str, Label]:
    rows, names = json.loads(file.read_bytes()), {name[0]: name for name in ABILITIES}
    questions = dict.fromkeys((row["history"] or [[row["instruction"]]])[0][0] for row in rows)
    return {
        question.strip(): Label(Category(names[letter], (names[letter],)), "a large model")
        for question, letter in zip(questions, INITIALS, strict=True)
    }


def opened(file: Path, given: list[str], out: Path) -> tuple[Path, Chat, JobRunner]:
    spec = compose([*SETTINGS, f"posttrain.sft={file}", *given, f"home={out}"])
    chat = Chat(model := starting_model(spec.posttrain), None, spec.posttrain.seq_len)
    setup, tokenizer = posttrain_setup(spec), chat.save(out / "tokenizer")
    return model, chat, JobRunner(spec.posttrain, setup, tokenizer, chat.seq_len, out, ignore)


def sorting(file: Path, seed: int, given: list[str], out: Path) -> None:
    """Twenty questions of each ability, so that chance is a third."""
    truth, draw, audit = reference(file), random.Random(seed), Audit()
    model, _, runner = opened(file, given, out)
    each = ([x for x in truth if truth[x].category.ability == name] for name in ABILITIES)
    asked = [question for own in each for question in draw.sample(own, 20)]
    labels = sort_questions(asked, Labeller(model, runner, audit), audit)
    pairs = Counter((truth[x].category.ability, labels[x].category.ability) for x in labels)
    print(f"{sum(pairs[x, x] for x in ABILITIES)} of {len(asked)} agree", audit.counts, pairs)


def selection(
    file: Path, seed: int, given: list[str], out: Path, ability: str, is_within: bool = False
) -> None:
    """The seed draws the split, the pools, the random samples and the order of training.

    The random samples are from every ability's pool, or with `is_within`, from this one's.
    """
    model, chat, runner = opened(file, [f"seed={seed}", *given], out)
    samples, labels, draw = read_instructions(file), reference(file), random.Random(seed)
    assert all(opening(one) in labels for one in samples)
    split = [(one, one.lot(seed) <= runner.spec.val_share) for one in samples]
    every, candidates = candidates_of(split, labels, chat, seed), []
    for name, (part, size) in product(ABILITIES, SIZES.items()):
        own = among(every, name, part)
        candidates += draw.sample(own, min(size, len(own)))
    select([one for one in candidates if one.ability == ability], model, runner, Audit())

    def tuned(name: str, chosen: list[Candidate]) -> Path:
        examples = examples_of(chosen)
        how = (runner.spec.tune, Tuning(objective="sft"), model, (examples, examples[:1]))
        return runner.train(f"probe_{name}", *how)[0]  # by that name, no peak is measured

    pool, tests = (among(candidates, ability, part) for part in ("pool", "test"))
    size = len(kept := [one for one in pool if one.is_kept])
    name = f"random_{size}_{ability if is_within else 'any'}"
    drawn_from = pool if is_within else [one for one in candidates if one.part == "pool"]
    drawn = random.Random(f"{seed}/{name}").sample(drawn_from, size)
    arms = [([], model), (kept, tuned(f"kept_{ability}", kept)), (drawn, tuned(name, drawn))]
    cells = [ability, str(seed), f"{size} of {len(pool)}", str(len(tests))]
    for chosen, weights in arms:
        loss = -sum(scores_of("", weights, tests, runner)) / sum(one.tokens for one in tests)
        cells.append(f"{loss:.4f} ({sum(one.tokens for one in chosen)})")
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("selection", "within", "sorting"))
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--abilities", choices=ABILITIES, nargs="+", default=[*ABILITIES])
    parser.add_argument("--keep", type=Path, help="a folder in which a later part finds the runs")
    arguments = parser.parse_args()
    file, given = arguments.file.absolute(), arguments.overrides
    with kept_warm(), tempfile.TemporaryDirectory() as scratch:
        out = (arguments.keep or Path(scratch)).absolute()
        if arguments.part == "sorting":
            sorting(file, 0, given, out / "sorting")
            return
        print("Each loss is on the tests, with the tokens that were trained on.")
        print("| ability | seed | kept | tests | before | selected | random |", flush=True)
        for ability, seed in product(arguments.abilities, arguments.seeds):
            selection(file, seed, given, out / str(seed), ability, arguments.part == "within")


if __name__ == "__main__":
    main()
