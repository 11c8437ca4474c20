"""The demo's post-training data: questions on its facts, with helpful and unhelpful replies."""

import random
from pathlib import Path

from seatrial.core.json_lines import write_json_lines
from seatrial.stages.demo.world import Fact, Topic


def write_dialogues(folder: Path, facts: dict[Topic, list[Fact]], draw: random.Random) -> None:
    instructions, preferences = [], []
    for known in facts.values():
        for fact in known:
            question = f"{fact.thing}的{fact.attribute.name}是？"
            reply = f"{fact.stem}{fact.value}。"
            other = draw.choice([x for x in known if x != fact])
            poor = [
                f"{other.stem}{other.value}。",
                f"{fact.thing}，{fact.thing}，{fact.thing}。",
                "不知道。",
            ]
            instructions.append({"instruction": question, "output": reply})
            preferences.append({"prompt": question, "chosen": reply, "rejected": draw.choice(poor)})
    write_json_lines(folder / "sft.jsonl", instructions)
    write_json_lines(folder / "preferences.jsonl", preferences)
