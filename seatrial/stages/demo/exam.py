"""The demo's exam, in C-Eval's layout. It tests recall of the corpus, and nothing more."""

import json
import random
from pathlib import Path

from seatrial.core.exam import LETTERS
from seatrial.core.files import write_atomically, write_csv
from seatrial.stages.demo.world import Fact, Topic

EXAMPLES_A_SUBJECT = 5


def write_exam(folder: Path, facts: dict[Topic, list[Fact]], draw: random.Random) -> None:
    for topic, known in facts.items():
        shuffled = draw.sample(known, len(known))
        splits = {"dev": shuffled[:EXAMPLES_A_SUBJECT], "val": shuffled[EXAMPLES_A_SUBJECT:]}
        for split, asked in splits.items():
            write_csv(
                folder / split / f"{topic.handle}_{split}.csv",
                ["id", "question", *LETTERS, "answer"],
                [[number, *_question(fact, draw)] for number, fact in enumerate(asked)],
            )
    mapping = {topic.handle: [topic.handle.title(), topic.name, "Demo"] for topic in facts}
    write_atomically(folder / "subject_mapping.json", json.dumps(mapping, ensure_ascii=False))


def _question(fact: Fact, draw: random.Random) -> list[str]:
    options = draw.sample([value for value in fact.attribute.values if value != fact.value], 3)
    position = draw.randrange(len(LETTERS))
    options.insert(position, fact.value)
    return [f"{fact.stem}____。", *options, LETTERS[position]]
