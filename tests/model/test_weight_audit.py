"""Folders that hold more, less or other than their config says. transformers is the oracle."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rig.families import PUBLISHED, TINY_FAMILIES, save_tiny
from rig.oracle import write_model
from seatrial.core.errors import BadInput
from seatrial.files.audit import Audit
from seatrial.model.config import shape_in
from seatrial.model.families import shape_of_config
from seatrial.model.huggingface import stored_sizes
from seatrial.model.serving import read_model
from seatrial.model.tensor_names import their_names, their_tensors
from seatrial.model.weight_audit import audit_model_folder
from seatrial.model.weight_files import HEAD, INDEX_FILE, WHOLE_FILE
from seatrial.stages.evaluate import find_model

pytestmark = pytest.mark.slow
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("saved") / "m", "llama")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "m")


def configure(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def add_tensor(folder, name):
    weights = load_file(folder / WHOLE_FILE) | {name: torch.ones(4)}
    save_file(weights, folder / WHOLE_FILE, {"format": "pt"})


def shard(folder, *parts, unlisted=()):
    names = [f"model-{n:05d}-of-{len(parts):05d}.safetensors" for n in range(1, len(parts) + 1)]
    for name, part in zip(names, parts, strict=True):
        save_file(part, folder / name, {"format": "pt"})
    places = {x: name for name, part in zip(names, parts, strict=True) for x in part}
    listed = {x: name for x, name in places.items() if x not in unlisted}
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": listed}))
    return names


def audited(folder):
    audit_model_folder(folder, audit := Audit())
    return audit.counts


def assert_as_in_transformers(folder):
    tokens, theirs = torch.arange(40)[None], AutoModelForCausalLM.from_pretrained(folder)
    ours = read_model(folder)[0].logits(tokens)
    torch.testing.assert_close(ours, theirs(tokens).logits, atol=1e-4, rtol=0)
    return ours


@pytest.mark.parametrize("kind", TINY_FAMILIES)
def test_a_plain_save_of_any_family_gives_no_notice(tmp_path, kind):
    save_tiny(tmp_path / "m", kind)
    assert audited(find_model(str(tmp_path / "m"))) == {}


def test_the_names_found_without_torch_are_the_decoders():
    for config in PUBLISHED.values():
        shape = shape_of_config(config)
        shape = shape.model_copy(
            update={"layers": 4, "tied": False, "experts": min(shape.experts, 8)}
        )
        sizes = stored_sizes(shape).items()
        names = {x.name for one in sizes for x in their_tensors(*one, shape, config)}
        assert their_names(shape, config["model_type"]) == names


def test_unused_tensors_are_those_that_transformers_finds_unexpected(folder):
    add_tensor(folder, "model.layers.0.self_attn.rotary_emb.inv_freq")
    add_tensor(folder, "model.layers.0.self_attn.q_norm.weight")
    configure(folder, num_hidden_layers=1)
    _, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert audited(folder) == {"left_out/tensors": len(loading["unexpected_keys"])}


def test_other_files_an_own_head_and_ignored_keys_are_named(folder):
    shard(folder, load_file(folder / WHOLE_FILE))
    configure(folder, tie_word_embeddings=True, logit_scale=0.5)
    assert audited(folder) == {"left_out/files": 1, "changed/tied_heads": 1, "left_out/keys": 1}


def test_shards_count_for_all_that_they_hold_unless_they_disagree(folder):
    weights = load_file(folder / WHOLE_FILE)
    (folder / WHOLE_FILE).unlink()
    configure(folder, tie_word_embeddings=True)
    names = shard(folder, weights, {f"{QUERY}.weight": weights[f"{QUERY}.weight"]}, unlisted=[HEAD])
    assert_as_in_transformers(folder)
    shard(folder, weights, {HEAD: weights[HEAD] + 1})
    with pytest.raises(BadInput, match="different values of lm_head"):
        read_model(folder)
    for name in (names[1], INDEX_FILE):
        (folder / name).unlink()
        with pytest.raises(BadInput, match=f"{names[1]}|one whole save"):
            read_model(folder)


def test_a_missing_head_is_not_made_up(folder):
    weights = load_file(folder / WHOLE_FILE)
    save_file({k: v for k, v in weights.items() if k != HEAD}, folder / WHOLE_FILE)
    with pytest.raises(BadInput, match="no lm_head"):
        read_model(folder)
    configure(folder, architectures=["LlamaForSequenceClassification"])
    with pytest.raises(BadInput, match="no score"):
        read_model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "LoRA adapter"),
        (lambda folder: add_tensor(folder, f"{QUERY}.lora_A.default.weight"), "an adapter's"),
        (lambda folder: add_tensor(folder, f"{QUERY}.weight_scale"), "quantised"),
        (lambda folder: configure(folder, transformers_weights="b.safetensors"), "Rename it"),
        (lambda folder: configure(folder, is_causal=False), "is_causal"),
    ],
)
def test_a_folder_that_means_other_weights_is_refused(folder, change, message):
    change(folder)
    with pytest.raises(BadInput, match=message):
        shape_in(find_model(str(folder)))


def test_an_edit_to_the_config_of_our_export_is_obeyed(folder, tmp_path):
    export = write_model(tmp_path / "export", read_model(folder)[0])
    before = assert_as_in_transformers(export)
    configure(export, rope_theta=50.0, rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert not torch.allclose(assert_as_in_transformers(export), before, atol=1e-3)
