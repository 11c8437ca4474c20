"""The demo's files, generated into the store when they are first needed."""

import random
from pathlib import Path

from seatrial.core.store import Store, code_version, key_of
from seatrial.stages.demo.corpus import write_corpus
from seatrial.stages.demo.dialogues import write_dialogues
from seatrial.stages.demo.exam import write_exam
from seatrial.stages.demo.world import invent_facts


def demo_folder(store: Store, seed: int) -> Path:
    """A folder with `corpus/`, `exam/` and `posttrain/`."""

    def generate(folder: Path) -> None:
        draw = random.Random(seed)
        facts = invent_facts(draw)
        write_corpus(folder / "corpus", facts, draw)
        write_exam(folder / "exam", facts, draw)
        write_dialogues(folder / "posttrain", facts, draw)

    folder, _ = store.obtain("demo", key_of(seed, code_version(("stages/demo",))), generate)
    return folder
