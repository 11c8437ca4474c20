"""A generator answers the tree's instructions, and what passes the checks is kept."""

import ast
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from seatrial.core.files import write_atomically
from seatrial.core.lessons import Text
from seatrial.core.model_config import shape_in
from seatrial.core.results import Findings
from seatrial.core.secrets import redact
from seatrial.stages.data.minhash import keys_of, marks_of
from seatrial.stages.evaluate.models import find_model
from seatrial.stages.posttrain.arithmetic import checked_equations, ends_with
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.endpoint import ask_endpoint
from seatrial.stages.posttrain.knowledge import Instruction, instructions_of
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.posttrain.workshop import Workshop

DOMAIN = "model_generated"
_NEAR = 0.8
_FENCED = re.compile(r"^ *```([^\n`]*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def synthesise(model: Path, shop: Workshop) -> tuple[list[Conversation], Findings]:
    spec, seed = shop.spec.synthesis, shop.site.seed
    instructions = instructions_of(str(spec.tree), spec.each, seed)
    questions = [one.text for one in instructions]
    if spec.endpoint:
        replies = ask_endpoint(spec, questions, seed, shop.out / "answers/endpoint", shop.sink)
    else:
        own = spec.generator and find_model(spec.generator, key="posttrain.synthesis.generator")
        replies = _generated(questions, own or model, shop)
    reasons = judged(instructions, replies)
    generator = redact(spec.generator or shop.spec.model or "the trial's model")
    files = {
        "kept": shop.out / DOMAIN / "synthetic.jsonl",
        "dropped": shop.out / "synthetic_dropped.jsonl",
    }
    lines: dict[str, list[str]] = {"kept": [], "dropped": []}
    kept: list[Conversation] = []
    for instruction, reply, reason in zip(instructions, replies, reasons, strict=True):
        row = {
            "instruction": instruction.text,
            "output": reply,
            "point": "/".join(instruction.point),
        }
        row |= {"origin": "model-generated", "generator": generator}
        row |= {"dropped": reason} if reason else {"text": f"{instruction.text}\n{reply}"}
        lines["dropped" if reason else "kept"].append(json.dumps(row, ensure_ascii=False) + "\n")
        if reply and not reason:
            asked = ({"role": "user", "content": instruction.text},)
            kept.append(
                Conversation(f"{files['kept']}, line {len(kept) + 1}", asked, reply.strip())
            )
    for name, file in files.items():
        write_atomically(file, "".join(lines[name]))
    counts = {f"dropped/{why}": n for why, n in Counter(filter(None, reasons)).items()}
    counts |= {"instructions": len(instructions), "kept": len(kept)}
    return kept, Findings(
        {f"posttrain/synthesis/{name}": count for name, count in counts.items()},
        files={
            "posttrain/synthetic": files["kept"].parent,
            "posttrain/synthetic_dropped": files["dropped"],
        },
    )


def judged(instructions: Sequence[Instruction], replies: Sequence[str | None]) -> list[str | None]:
    """Why each is dropped, or None."""
    reasons = [_objection(*pair) for pair in zip(instructions, replies, strict=True)]
    first_with: dict[object, int] = {}
    marks = marks_of(
        [f"{one.text}\n{reply}" for one, reply in zip(instructions, replies, strict=True)]
    )
    for place, keys in enumerate(keys_of(marks, _NEAR).tolist()):
        if reasons[place]:
            continue
        # Two sums in one wording are no duplicates if their numbers differ.
        numbers = tuple(re.findall(r"\d+", instructions[place].text))
        earlier = {first_with.setdefault((numbers, key), place) for key in keys} - {place}
        likeness = [(marks[n]["signature"] == marks[place]["signature"]).mean() for n in earlier]
        is_solved = instructions[place].answer is not None
        is_asked_again = (
            is_solved and first_with.setdefault(instructions[place].text, place) != place
        )
        if is_asked_again or max(likeness, default=0) >= _NEAR:
            reasons[place] = "duplicate"
    return reasons


def _objection(instruction: Instruction, reply: str | None) -> str | None:
    if reply is None or not reply.strip():
        return "unfinished" if reply is None else "empty"
    if instruction.subject == "code":
        blocks = _FENCED.findall(reply)
        is_broken = any(
            kind.strip().lower() in ("python", "python3", "py") and not _parses(x)
            for kind, x in blocks
        )
        return "no_code" if not blocks else "syntax_error" if is_broken else None
    equations, answer = checked_equations(reply), instruction.answer
    if not all(equations) or (answer is not None and not ends_with(reply, answer)):
        return "wrong_arithmetic"
    return None if equations or answer is not None else "nothing_to_check"


def _parses(code: str) -> bool:
    """Parsing runs none of it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(textwrap.dedent(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _generated(questions: Sequence[str], model: Path, shop: Workshop) -> list[str | None]:
    spec = shop.spec.synthesis
    chat = Chat(model, None if spec.generator else shop.spec.template, shape_in(model)[1])
    prompts = {n: chat.prompt([{"role": "user", "content": x}]) for n, x in enumerate(questions)}
    asked = {place: Text(tokens=found[1]) for place, found in prompts.items() if found}
    how = spec.model_dump(include={"max_new_tokens", "temperature"})
    how |= {"samples": 1, "ends": chat.ends, "context": chat.seq_len, "seed": shop.site.seed}
    answers = shop.ask("answering instructions", model, [*asked.values()], **how)
    ended = {
        n: one.samples[0]
        for n, one in zip(asked, answers, strict=True)
        if one.samples[0][-1] in chat.ends
    }
    return [chat.decode(ended[place]) if place in ended else None for place in prompts]
