"""A real DeepSpeed step on our tokens, against TRL's trainers on the same conversations."""

import pytest
import torch

from rig.chats import save_chat_model, turn
from rig.data import prose
from rig.jobs import tiny_job
from rig.layouts import run_by_size
from seatrial.checkpoint.manifest import Export
from seatrial.core.writing import write_records
from seatrial.distributed.layout import Layout
from seatrial.model.config import shape_in
from seatrial.model.serving import read_model
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.templating import Chat
from seatrial.training.data_loader import padded, text_scores
from seatrial.training.dataset import Example
from seatrial.training.job import Tuning

pytestmark = pytest.mark.slow

ROWS = [(prose(n, 2 + n), prose(10 + n, 1 + 3 * n), prose(20 + n, 9 - 2 * n)) for n in range(4)]
TUNINGS = {
    "sft": Tuning(objective="sft"),
    "reward": Tuning(objective="reward"),
    "dpo": Tuning(objective="dpo", beta=0.1, nll_weight=0.5),
}
LAYOUTS = {"one": Layout(), "dp": Layout(dp=2), "zero3": Layout(dp=2, zero=3), "tp": Layout(tp=2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    for name in ("sft", "dpo"):
        save_chat_model(folder / name, tie_word_embeddings=True)
    save_chat_model(folder / "reference", seed=1)
    save_chat_model(folder / "reward", head="SequenceClassification", num_labels=1)
    return folder


def scores_of(model, texts):
    with torch.no_grad():
        features = model(padded(texts, 0, torch.device("cpu")))
        return text_scores(texts, features, model.head, model.shape.is_scorer).tolist()


def examples_of(objective, folder):
    chat, reference = Chat(folder / objective, None, 256), read_model(folder / "reference")[0]
    for prompt, *replies in ROWS:
        texts = [chat.text(Conversation("", (turn("user", prompt),), reply)) for reply in replies]
        texts = texts[:1] if objective == "sft" else texts
        yield Example(texts=texts, reference=scores_of(reference, texts))


@pytest.fixture(scope="module")
def histories(folder):
    jobs = []
    for objective, tuning in TUNINGS.items():
        examples, start = list(examples_of(objective, folder)), folder / objective
        write_records(start / "lessons/train.jsonl", examples)
        write_records(start / "lessons/val.jsonl", examples[:3])  # which two ranks cannot halve
        fields = {"shape": shape_in(start)[0], "start": start, "tuning": tuning, "steps": 4}
        for name, layout in LAYOUTS.items():
            export = Export(folder=folder / f"{objective} {name}", tokenizer=None)
            own = {
                "global_batch": 4,
                "micro_batch": {"one": 4, "zero3": 2}.get(name, 1),
                "lr": 1e-3,
            }
            own |= {"layout": layout, "export": export}
            jobs.append(tiny_job(start / "lessons", f"{objective} {name}", **fields, **own))
    return run_by_size(jobs, folder)


def trainer_of(objective, folder):
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    start = folder / objective
    shared = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": "none"}
    shared |= {"gradient_checkpointing": False}
    rows = [
        {"prompt": [turn("user", prompt)]}
        | {"completion" if objective == "sft" else "chosen": [turn("assistant", chosen)]}
        | ({} if objective == "sft" else {"rejected": [turn("assistant", rejected)]})
        for prompt, chosen, rejected in ROWS
    ]
    given = {"train_dataset": Dataset.from_list(rows)}
    given |= {"processing_class": AutoTokenizer.from_pretrained(start)}
    if objective == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(start)
        return trl.RewardTrainer(model, args=trl.RewardConfig(**shared), **given)
    model = AutoModelForCausalLM.from_pretrained(start)
    if objective == "sft":
        return trl.SFTTrainer(model, args=trl.SFTConfig(**shared), **given)
    config = trl.DPOConfig(beta=0.1, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5], **shared)
    reference = AutoModelForCausalLM.from_pretrained(folder / "reference")
    return trl.DPOTrainer(model, reference, args=config, **given)


@pytest.mark.parametrize("objective", TUNINGS)
def test_the_loss_and_its_gradient_are_trls(histories, folder, objective):
    trainer, history = trainer_of(objective, folder), histories[f"{objective} one"]
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in trainer.model.parameters()])
    first = history.steps[0]
    print(f"{objective}: ours {first.loss:.8f}, TRL's {loss.item():.8f}")
    assert first.loss == pytest.approx(loss.item(), abs=1e-5)
    assert first.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    if objective == "dpo":
        logged = [trainer._metrics["train"][f"logps/{side}"][0] for side in ("chosen", "rejected")]
        assert [first.notes["chosen_logprob"], first.notes["rejected_logprob"]] == pytest.approx(
            logged
        )


@pytest.mark.parametrize("layout", ["dp", "zero3", "tp"])
@pytest.mark.parametrize("objective", TUNINGS)
def test_two_ranks_equal_one(histories, objective, layout):
    one, two = histories[f"{objective} one"], histories[f"{objective} {layout}"]
    for ours, theirs in zip(one.steps, two.steps, strict=True):
        assert (theirs.loss, theirs.grad_norm) == pytest.approx(
            (ours.loss, ours.grad_norm), rel=1e-4, abs=1e-5
        )
        assert theirs.notes == pytest.approx(ours.notes, rel=1e-4, abs=1e-5)
        assert (theirs.tokens, theirs.flops) == (ours.tokens, ours.flops)
    assert two.validations == pytest.approx(one.validations, rel=1e-4)


@pytest.mark.usefixtures("histories")
def test_transformers_reads_the_exported_reward_model(folder):
    from transformers import AutoModelForSequenceClassification

    texts, exported = next(examples_of("reward", folder)).texts, folder / "reward dp"
    theirs = AutoModelForSequenceClassification.from_pretrained(exported)
    rewards = [theirs(torch.tensor([text.tokens])).logits.item() for text in texts]
    assert scores_of(read_model(exported)[0], texts) == pytest.approx(rewards, abs=1e-5)
