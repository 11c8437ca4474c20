"""Continued pre-training, long context and `model=PATH`, from the overrides to the export."""

import csv
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rig.chats import CHATML, save_chat_model
from rig.data import write_corpus
from rig.families import save_tiny
from rig.trials import SMALL, trained
from seatrial.compose import requests_for
from seatrial.core.errors import BadInput
from seatrial.core.events import read_events
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.stage import judge
from seatrial.training.data_loader import Batches
from seatrial.training.job import TrainJob
from seatrial.trial.folder import RunIdentity
from seatrial.trial.preflight import check_request
from seatrial.trial.recipe import with_recipe

pytestmark = pytest.mark.slow

SHORT = ["train.seq_len=32", "train.global_batch=4", "train.steps=10", "train.validations=1"]


def job_of(run):
    (job,) = json.loads((run.folder / "train/attempts/1/jobs.json").read_text())["jobs"]
    return TrainJob.model_validate(job)


def column(run, table, name="loss"):
    with (run.folder / f"train/{table}.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("start") / "模型", "qwen3", head_dim=8)


def test_it_starts_at_transformers_loss_and_is_exported_as_what_it_was(start, tmp_path):
    corpus = f"data.path={write_corpus(tmp_path / 'corpus')}"
    (run,) = trained(
        tmp_path / "home", "run", f"train.init={start}", corpus, *SHORT, "parallel.tp=2"
    )
    first = Batches(job_of(run)).train(1)
    theirs = AutoModelForCausalLM.from_pretrained(start)(first, labels=first).loss.item()
    assert column(run, "steps")[0] == pytest.approx(theirs, rel=1e-5)
    before, after = column(run, "validation")
    assert after < before

    model = AutoModelForCausalLM.from_pretrained(run.folder / "train/model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "train/model")
    held_out = Batches(job_of(run)).validation()
    assert (type(model).__name__, tokenizer.chat_template) == ("Qwen3ForCausalLM", CHATML)
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(after, rel=1e-5)
    assert model.generate(**tokenizer("天地", return_tensors="pt"), max_new_tokens=2).numel() > 2

    again = trained(tmp_path / "home", "again", f"recipe={run.folder}", "parallel.cp=2")
    assert judge([run], again, CompareSpec(judge=())).verdict == "pass"
    with pytest.raises(BadInput, match="The workload has"):
        with_recipe(*requests_for("train", [f"recipe={run.folder}", "workload=long_context"]))


def test_other_weights_or_a_key_that_it_never_had_make_another_run(tmp_path):
    def identity(*more):
        return RunIdentity.of(*requests_for("train", [f"train.init={tmp_path}/m", *more]))

    save_chat_model(tmp_path / "m")
    first = identity()
    older = {key: value for key, value in first.settings.items() if key != "train.mask_documents"}
    first = first.model_copy(update={"settings": older})
    assert first.difference_from(identity()) is None
    assert "mask_documents=False" in first.difference_from(identity("train.mask_documents=true"))
    shutil.copy(save_chat_model(tmp_path / "other", seed=1) / "model.safetensors", tmp_path / "m")
    assert "input files have changed" in first.difference_from(identity())


def test_a_longer_context_with_yarn_is_in_the_export(start, tmp_path):
    longer = ["model.rope_scaling={factor:2,original_context:256}", "train.seq_len=300"]
    (run,) = trained(tmp_path, "run", f"train.init={start}", "data=random", *SHORT, *longer)
    model = AutoModelForCausalLM.from_pretrained(run.folder / "train/model")
    held_out = Batches(job_of(run)).validation()
    assert model.config.max_position_embeddings == 300
    with torch.no_grad():
        loss = model(held_out, labels=held_out).loss.item()
    assert loss == pytest.approx(run.metrics["train/val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.layers=1"], "model.layers=1 is not that of the weights"),
        (["model.qk_norm=false"], "model.qk_norm=False is not that of the weights"),
        (["model=llama_tiny"], "train.init brings its own shape"),
        (["model.image_size=32"], "model.image_size=32 is not"),
        (["data.tokenizer=null", "data.vocab=300"], "has no tokenizer.json"),
    ],
)
def test_what_would_not_be_that_model_is_refused_before_any_work(
    start, tmp_path, overrides, message
):
    (request,) = requests_for("train", [f"train.init={start}", f"home={tmp_path}", *overrides])
    with pytest.raises(BadInput, match=message):
        check_request(request)


def test_weights_that_lack_a_tensor_are_named(tmp_path):
    folder = save_tiny(tmp_path / "m", "mistral", vocab_size=300)
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=r"have no model\.layers\.3\."):
        trained(tmp_path, "run", f"train.init={folder}", "data=random", "data.vocab=300", *SHORT)


def test_masked_documents_count_only_the_attention_that_they_need(tmp_path):
    masked = [
        *SMALL,
        "data=random",
        "train.seq_len=512",
        "train.steps=3",
        "train.mask_documents=true",
    ]
    (run,) = trained(tmp_path, "run", *masked, "parallel.cp=2")
    job, steps = job_of(run), [e for e in read_events(run.folder / "train") if e.event == "step"]
    for step in steps:
        rows = [bytes(row[:-2].ne(0).tolist()) + b"\1" for row in Batches(job).train(step.step)]
        lengths = [len(text) + 1 for row in rows for text in row[:-1].split(b"\0")]
        attention = 12 * job.shape.layers * job.shape.query_width * sum(n * n for n in lengths)
        assert len(lengths) > len(rows)
        assert step.flops == pytest.approx(attention + 6 * job.shape.matmul_params * 4 * 512)
    assert 0 < run.metrics["train/masked_flops_share"] < 1
    with pytest.raises(BadInput, match="document masks"):
        judge([run], trained(tmp_path, "open", *masked[:-1]), CompareSpec())
