"""Selection by ability, and a local labeller, on real ranks and beside transformers."""

import json
import math

import numpy as np
import pytest
import torch

from rig.chats import save_chat_model, turn
from rig.data import prose
from rig.labeller import lines
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.core.updates import ignore
from seatrial.files.audit import Audit
from seatrial.stages.posttrain.abilities import candidates_of
from seatrial.stages.posttrain.categories import Category, Label, sort_questions
from seatrial.stages.posttrain.conversations import Conversation, read_instructions
from seatrial.stages.posttrain.labeller import Labeller
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.stage import posttrain
from seatrial.stages.posttrain.templating import Chat
from seatrial.trial.inputs import posttrain_setup

pytestmark = pytest.mark.slow

RATE = 3e-5
SHORT = [
    *("posttrain.global_batch=4", f"posttrain.tune.lr={RATE}", "posttrain.validations=1"),
    *("posttrain.filter.enabled=false", "posttrain.select=1", "posttrain.abilities.enabled=true"),
    *("train.precision=fp32", "parallel.dp=1", "checkpoint.final=false"),
]
POOL = [
    (f"{prose(n, 2)} {n}?", "ab\n" * (2 + n) + "ab" if n % 2 else prose(n + 50, 2))
    for n in range(16)
]
WANTED = [(f"{prose(n, 2)} {n}?", "ab\n" * 5 + "ab") for n in (1, *range(100, 107))]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    home = tmp_path_factory.mktemp("home")
    files = {
        "sft": [{"prompt": question, "output": reply} for question, reply in POOL],
        "abilities.held_out": [{"prompt": question, "output": reply} for question, reply in WANTED],
        "labeller.labels": [{"question": x, "category": "planning"} for x, _ in POOL + WANTED],
    }
    for key, rows in files.items():
        (home / f"{key}.json").write_text(json.dumps(rows))
    spec = compose([*SHORT, *(f"posttrain.{x}={home}/{x}.json" for x in files), f"home={home}"])
    model = save_chat_model(home / "model", max_position_embeddings=512)
    done = posttrain(spec.posttrain, posttrain_setup(spec), model, spec.store, home / "out")
    peer, tokenizer = (x.from_pretrained(model) for x in (AutoModelForCausalLM, AutoTokenizer))

    def losses(question, reply):
        turns = [turn("user", question), turn("assistant", reply)]
        asked = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"])
        logits = peer(tokens[None]).logits[0, len(asked) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, tokens[len(asked) :], reduction="none")

    sources = {
        one.where: (one.prompt[0]["content"], one.reply)
        for name in ("sft", "abilities.held_out")
        for one in read_instructions(home / f"{name}.json")
    }
    rows = [row | {"pair": sources[row["source"]]} for row in lines(home / "out/influences.jsonl")]
    return home, spec, done.findings, rows, peer, losses


def test_influence_is_the_inner_product_with_adams_step_on_the_guides(world):
    *_, rows, peer, losses = world

    def gradient(loss):
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*peer.parameters()])])

    guides = [losses(*row["pair"]) for row in rows if row["part"] == "guide"]
    step = RATE * gradient(torch.cat(guides).mean()).sign()  # Adam's first
    pool = [row for row in rows if row["part"] == "pool"]
    exact = [
        (gradient(losses(*row["pair"]).sum()) @ step).item() / math.sqrt(row["tokens"])
        for row in pool
    ]
    assert [row["influence"] for row in pool] == pytest.approx(exact, abs=0.02 * max(exact))


def test_samples_like_the_held_out_set_are_kept_in_a_file_for_sft(world):
    _, _, findings, rows, *_ = world
    kept = [row["pair"][1] for row in rows if row["is_kept"]]
    alike = [x["pair"][1] for x in rows if x["part"] == "pool" and "ab\n" in x["pair"][1]]
    assert len(kept) == math.ceil(findings.metrics["posttrain/abilities/logic/samples"] / 2)
    assert set(alike) <= set(kept) or set(kept) <= set(alike)
    assert [one.reply for one in read_instructions(findings.files["posttrain/selected"])] == kept


def test_sft_trains_on_the_kept_samples_and_no_held_out_prompt(world):
    home, _, _, rows, *_ = world
    chat = Chat(home / "model", None, 512)
    trained = [
        chat.decode(x["texts"][0]["tokens"]) for x in lines(home / "out/sft/lessons/train.jsonl")
    ]
    assert len(trained) == sum(row["is_kept"] for row in rows)
    assert not [text for text in trained for question, _ in WANTED if question.strip() in text]


def test_the_reported_loss_is_that_of_samples_which_the_probe_never_saw(world):
    _, _, findings, rows, _, losses = world
    tests = [losses(*row["pair"]) for row in rows if row["part"] == "test"]
    whole, kind = lines(findings.files["posttrain/abilities"])
    assert kind == whole | {"category": "planning"}
    assert (whole["guides"], whole["tests"]) == (4, 4)
    assert whole["loss_before"] == pytest.approx(torch.cat(tests).mean().item(), rel=1e-4)
    assert findings.metrics["posttrain/abilities/logic/loss_after"] < whole["loss_before"]


def test_two_spellings_of_a_held_out_prompt_are_on_one_side(world):
    questions = [f"{word} {n}" for n in range(8) for word in ("why", "WHY")]
    labels = {
        x: Label(Category("logic" if x.islower() or x == "WHY 0" else "cognition", ("a",)), None)
        for x in questions
    }
    split = [(Conversation(x, (turn("user", x),), "So."), True) for x in questions]
    parts = [x.part for x in candidates_of(split, labels, Chat(world[0] / "model", None, 64), 0)]
    assert parts[::2] == parts[1::2]
    assert parts.count("guide") == 8


def test_a_local_labeller_weighs_whole_replies_and_counts_its_guesses(world):
    home, spec, *_, losses = world
    (file := home / "kinds.yaml").write_text("logic: [ab, sums]\ncognition: [facts]")
    own = spec.posttrain.labeller.model_copy(update={"categories": file, "labels": None})
    settings = spec.posttrain.model_copy(update={"labeller": own})
    runner = JobRunner(settings, posttrain_setup(spec), home, 512, home / "local", ignore)
    labeller = Labeller(home / "model", runner, audit := Audit())
    prompts, options = ["ab ab", "ab, why", "x" * 5000], ["ab", "ab cd"]
    *found, too_long = labeller.weigh("", prompts, options)
    exact = [[-losses(x, option).sum().item() for option in options] for x in prompts[:2]]
    assert np.array(found) == pytest.approx(np.array(exact), rel=1e-4)
    assert too_long is None
    with pytest.raises(BadInput, match="does not fit the context"):
        sort_questions(["x" * 700], labeller, Audit())
    labels = sort_questions(["a", "b", "x" * 700], labeller, audit)
    assert [label.is_guess for label in labels.values()] == [True, True]
    assert audit.counts == {"guessed/categories": 2, "left_out/unsorted": 1}
