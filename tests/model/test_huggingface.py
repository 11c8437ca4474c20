import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rig.chats import save_chat_model
from rig.oracle import write_model
from seatrial.core.errors import BadInput
from seatrial.model.serving import read_model
from seatrial.model.weight_files import EMBEDDING, HEAD, INDEX_FILE, WHOLE_FILE

pytestmark = pytest.mark.slow

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("mistral", {"head_dim": 16}),
        ("qwen2", {}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_our_decoder_computes_what_the_family_does(tmp_path, kind, changes):
    folder, tokens = save_chat_model(tmp_path / "m", kind, **changes), torch.arange(100)[None]
    ours, theirs = read_model(folder)[0], AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(ours.logits(tokens), theirs(tokens).logits, atol=2e-5, rtol=0)
    assert ours.shape.params == theirs.num_parameters()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [("olmo2", {}, "model_type is olmo2"), ("llama", {"hidden_act": "relu"}, "hidden_act is relu")],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(BadInput, match=message):
        read_model(save_chat_model(tmp_path / "m", kind, **changes))


def assert_read_as_transformers_does(folder):
    ours, theirs = read_model(folder)[0], AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.arange(50)[None]
    torch.testing.assert_close(ours.logits(tokens), theirs(tokens).logits, atol=2e-5, rtol=0)
    assert ours.shape.params == theirs.num_parameters()
    return ours


def written(model, folder, base):
    return write_model(folder, model, base=base)


@pytest.mark.parametrize(
    "held",
    [
        lambda weight: {EMBEDDING: weight, HEAD: weight.flip(0)},
        lambda weight: {EMBEDDING: weight, HEAD: weight.clone()},
        lambda weight: {HEAD: weight},
    ],
    ids=["another head", "a copy", "the head alone"],
)
def test_a_tied_model_has_the_head_that_its_files_hold_and_keeps_it(tmp_path, held):
    folder = save_chat_model(tmp_path / "m", tie_word_embeddings=True)
    weights = load_file(folder / WHOLE_FILE)
    weights |= held(weights.pop(EMBEDDING))
    save_file(weights, folder / WHOLE_FILE, {"format": "pt"})
    model = assert_read_as_transformers_does(folder)
    again = written(model, tmp_path / "again", folder)
    assert assert_read_as_transformers_does(again).shape == model.shape
    assert (
        json.loads((again / "config.json").read_text())["tie_word_embeddings"] == model.shape.tied
    )


@pytest.fixture
def sharded(tmp_path):
    """With another model's shards left beside its own."""
    for seed, size in enumerate(("9KB", "20KB")):
        source = save_chat_model(tmp_path / f"source{seed}", seed=seed)
        model = AutoModelForCausalLM.from_pretrained(source)
        model.save_pretrained(tmp_path / str(seed), max_shard_size=size)
        shutil.copytree(tmp_path / str(seed), tmp_path / "m", dirs_exist_ok=True)
    assert len({file.name[-17:] for file in tmp_path.glob("m/*.safetensors")}) == 2
    return tmp_path / "m"


def test_the_index_says_which_shards_count_unless_one_file_holds_all(sharded, tmp_path):
    by_index = assert_read_as_transformers_does(sharded)
    shutil.copy(tmp_path / "source0" / WHOLE_FILE, sharded)
    whole = assert_read_as_transformers_does(sharded)
    assert not torch.equal(by_index.embed.weight, whole.embed.weight)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index: None, "no index says which counts"),
        (lambda index: index[:50], "cannot be loaded"),
        (lambda index: "[]", "cannot be loaded"),
        (lambda index: index.replace('"model-0', '"../1/model-0'), "outside it"),
        (lambda index: index.replace("model-00001", "model-00099"), "model-00099"),
    ],
)
def test_a_missing_or_damaged_index_is_named(sharded, damage, message):
    text = damage((file := sharded / INDEX_FILE).read_text())
    file.write_text(text) if text else file.unlink()
    with pytest.raises(BadInput, match=message):
        read_model(sharded)


def test_written_files_obey_the_umask(tmp_path):
    folder, before = save_chat_model(tmp_path / "m"), os.umask(0o027)
    try:
        again = written(read_model(folder)[0], tmp_path / "again", folder)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in again.iterdir()} == {0o640}
