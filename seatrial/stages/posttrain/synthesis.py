"""A generator answers the tree's instructions, and what passes the checks is kept."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from seatrial.core.json_lines import write_json_lines
from seatrial.core.model_config import shape_in
from seatrial.core.results import Findings
from seatrial.core.secrets import redact
from seatrial.stages.evaluate.models import find_model
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.endpoint import ask_endpoint
from seatrial.stages.posttrain.knowledge import instructions_of
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.posttrain.vetting import judged
from seatrial.stages.posttrain.workshop import Workshop

DOMAIN = "model_generated"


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
    return kept, Findings(
        {f"posttrain/synthesis/{name}": count for name, count in counts.items()},
        files={
            "posttrain/synthetic": files["kept"].parent,
            "posttrain/synthetic_dropped": files["dropped"],
        },
    )


def _generated(questions: Sequence[str], model: Path, shop: Workshop) -> list[str | None]:
    spec = shop.spec.synthesis
    chat = Chat(model, None if spec.generator else shop.spec.template, shape_in(model)[1])
    prompts = {n: chat.prompt([{"role": "user", "content": x}]) for n, x in enumerate(questions)}
    asked = {place: found[1] for place, found in prompts.items() if found}
    sampled = shop.sample("answering instructions", model, asked.values(), chat, spec)
    ended = {n: reply for n, (reply,) in zip(asked, sampled, strict=True) if reply[-1] in chat.ends}
    return [chat.decode(ended[place]) if place in ended else None for place in prompts]
