"""Synthetic data: a local model or an endpoint answers instructions, and sound replies are kept."""

import ast
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.secrets import redact
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import write_json_lines
from seatrial.evaluation.endpoint import Endpoint
from seatrial.files.audit import Audit
from seatrial.model.config import shape_in
from seatrial.model.weight_audit import audit_model_folder
from seatrial.stages.evaluate import find_model
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.knowledge import (
    Instruction,
    checked_equations,
    ends_with,
    instructions_of,
)
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import SynthesisSpec
from seatrial.stages.posttrain.templating import Chat

DOMAIN = "model_generated"

KEY_VARIABLE = "SEATRIAL_GENERATOR_KEY"

_NEAR = 0.8
_FENCED = re.compile(r"^ *```([^\n`]*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def synthesise(model: Path, runner: JobRunner) -> tuple[list[Conversation], Findings]:
    spec, seed = runner.spec.synthesis, runner.setup.seed
    instructions = instructions_of(str(spec.tree), spec.each, seed)
    questions = [one.text for one in instructions]
    audit = Audit()
    if spec.endpoint:
        cache = runner.out / "answers/endpoint"
        replies = ask_endpoint(spec, questions, seed, cache, runner.sink, audit)
    else:
        own = spec.generator and find_model(spec.generator, key="posttrain.synthesis.generator")
        if own:
            audit_model_folder(own, audit)
        replies = _generated(questions, own or model, runner)
    reasons = judged(instructions, replies)
    generator = redact(spec.generator or runner.spec.model or "the trial's model")
    files = {
        "kept": runner.out / DOMAIN / "synthetic.jsonl",
        "dropped": runner.out / "synthetic_dropped.jsonl",
    }
    rows: dict[str, list[dict[str, str | None]]] = {"kept": [], "dropped": []}
    kept: list[Conversation] = []
    for instruction, reply, reason in zip(instructions, replies, reasons, strict=True):
        row = {
            "instruction": instruction.text,
            "output": reply,
            "point": "/".join(instruction.point),
        }
        row |= {"origin": "model-generated", "generator": generator}
        row |= {"dropped": reason} if reason else {"text": f"{instruction.text}\n{reply}"}
        rows["dropped" if reason else "kept"].append(row)
        if reply and not reason:
            asked = ({"role": "user", "content": instruction.text},)
            kept.append(
                Conversation(f"{files['kept']}, line {len(kept) + 1}", asked, reply.strip())
            )
    for name, file in files.items():
        write_json_lines(file, rows[name])
    counts = {f"dropped/{why}": n for why, n in Counter(filter(None, reasons)).items()}
    counts |= {"instructions": len(instructions), "kept": len(kept)}
    return kept, audit.report("posttrain/synthesis", runner.out, runner.sink) | Findings(
        {f"posttrain/synthesis/{name}": count for name, count in counts.items()},
        files={
            "posttrain/synthetic": files["kept"].parent,
            "posttrain/synthetic_dropped": files["dropped"],
        },
    )


def _generated(questions: Sequence[str], model: Path, runner: JobRunner) -> list[str | None]:
    spec = runner.spec.synthesis
    chat = Chat(model, None if spec.generator else runner.spec.template, shape_in(model)[1])
    prompts = {n: chat.prompt([{"role": "user", "content": x}]) for n, x in enumerate(questions)}
    asked = {place: found[1] for place, found in prompts.items() if found}
    sampled = runner.sample(tr("answering instructions"), model, asked.values(), chat, spec)
    ended = {n: reply for n, (reply,) in zip(asked, sampled, strict=True) if reply[-1] in chat.ends}
    return [chat.decode(ended[place]) if place in ended else None for place in prompts]


def ask_endpoint(
    spec: SynthesisSpec,
    questions: Sequence[str],
    seed: int,
    folder: Path,
    sink: Sink,
    audit: Audit | None = None,
    model_key: str = "posttrain.synthesis.generator",
    label: str = "asking the endpoint",
) -> list[str | None]:
    """None: no usable reply. The audit counts why; without one, the sink is told."""
    own = audit or Audit()
    endpoint = Endpoint(
        str(spec.endpoint),
        str(spec.generator),
        folder,
        own,
        model_key=model_key,
        key_variable=KEY_VARIABLE,
    )
    bodies = [
        {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": spec.max_new_tokens,
            "temperature": spec.temperature,
            "seed": seed + place,
        }
        for place, question in enumerate(questions)
    ]
    replies = endpoint.chat(bodies, label, sink)
    for text in [] if audit else own.notices:
        sink(Notice(text))
    return replies


def judged(instructions: Sequence[Instruction], replies: Sequence[str | None]) -> list[str | None]:
    """Why each is dropped, or None."""
    from seatrial.stages.data.signatures import keys_of, signatures_of

    reasons = [_objection(*pair) for pair in zip(instructions, replies, strict=True)]
    first_with: dict[object, int] = {}
    marks = signatures_of(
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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(textwrap.dedent(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
