"""The demo's documents: one domain a topic, each in another file format, with planted faults."""

import random
from collections.abc import Callable
from pathlib import Path

from seatrial.core.json_lines import write_json_lines
from seatrial.stages.demo.world import Fact, Topic

DOCUMENTS_A_TOPIC = 400
SENTENCES_A_DOCUMENT = 36
PLANTED_A_TOPIC = 8
"""Of each kind: exact copies, and copies with one character changed."""
SPAM_A_TOPIC = 200
RANDOM_DOMAIN, RANDOM_DOCUMENTS = "random", 100
"""Characters drawn by lot. No filter can tell, and there is nothing in them to learn."""
_CHARS_A_RANDOM_DOCUMENT = 300
_PITCHES_A_SPAM = 30
_PITCHES = "加微信 限时优惠 点击链接 免费领取 全网最低 立即抢购 名额有限 厂家直销".split()  # noqa: SIM905


def write_corpus(folder: Path, facts: dict[Topic, list[Fact]], draw: random.Random) -> None:
    writers: list[Callable[[Path, list[str]], None]] = [_text, _markdown, _json_lines, _html]
    for (topic, known), write in zip(facts.items(), writers, strict=True):
        documents = [_article(known, draw) for _ in range(DOCUMENTS_A_TOPIC)]
        originals = draw.sample(documents, 2 * PLANTED_A_TOPIC)
        documents += originals[:PLANTED_A_TOPIC]
        documents += [text[:-1] + "！" for text in originals[PLANTED_A_TOPIC:]]
        documents += [_spam(known, draw) for _ in range(SPAM_A_TOPIC)]
        (folder / topic.handle).mkdir(parents=True)
        write(folder / topic.handle, documents)
    alphabet = sorted({char for known in facts.values() for fact in known for char in fact.value})
    (folder / RANDOM_DOMAIN).mkdir()
    _json_lines(folder / RANDOM_DOMAIN, [_random(alphabet, draw) for _ in range(RANDOM_DOCUMENTS)])


def _article(facts: list[Fact], draw: random.Random) -> str:
    sentences = [fact.sentence(draw) for fact in draw.sample(facts, SENTENCES_A_DOCUMENT)]
    return "\n\n".join("".join(sentences[i : i + 6]) for i in range(0, len(sentences), 6))


def _spam(facts: list[Fact], draw: random.Random) -> str:
    offers = (
        f"正宗{draw.choice(facts).thing}纪念品，{draw.choice(_PITCHES)}！"
        for _ in range(_PITCHES_A_SPAM)
    )
    return f"{''.join(offers)}编号{draw.randrange(10**6)}。"


def _random(alphabet: list[str], draw: random.Random) -> str:
    return "".join(draw.choices([*alphabet, *"，。" * 6], k=_CHARS_A_RANDOM_DOCUMENT))


def _text(folder: Path, documents: list[str]) -> None:
    for number, text in enumerate(documents):
        (folder / f"{number:04d}.txt").write_text(text, "utf-8")


def _markdown(folder: Path, documents: list[str]) -> None:
    for number, text in enumerate(documents):
        (folder / f"{number:04d}.md").write_text(f"# 见闻录\n\n{text}\n", "utf-8")


def _json_lines(folder: Path, documents: list[str]) -> None:
    write_json_lines(folder / "notes.jsonl", ({"text": text} for text in documents))


def _html(folder: Path, documents: list[str]) -> None:
    for number, text in enumerate(documents):
        body = "".join(f"<p>{paragraph}</p>" for paragraph in text.split("\n\n"))
        page = (
            '<html><head><meta charset="utf-8"></head><body><nav><a href="/">首页</a></nav>'
            f"<article>{body}</article></body></html>"
        )
        (folder / f"{number:04d}.html").write_text(page, "utf-8")
