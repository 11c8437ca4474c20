import json

import pytest
import torch

from rig.families import PUBLISHED, TINY_FAMILIES, model_of, save_tiny
from rig.jobs import DENSE, MOE
from rig.oracle import load_plainly, untrained, write_model
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.evaluation.language_model import Pack, reader_of
from seatrial.model.config import read_config, shape_in
from seatrial.model.families import differences
from seatrial.model.serving import read_model
from seatrial.trial.inputs import possible_shapes

TOKENS = torch.randint(64, (2, 40), generator=torch.Generator().manual_seed(0))


def shape_given(*overrides):
    (shape,) = possible_shapes(compose(["data.vocab=300", *overrides]))
    return shape


def config_file(folder, config):
    (file := folder / "config.json").write_text(json.dumps(config))
    return file


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_as_many_parameters_as_transformers_builds(tmp_path, name):
    shape = shape_given(f"model={config_file(tmp_path, PUBLISHED[name])}")
    with torch.device("meta"):
        assert shape.params == model_of(PUBLISHED[name]).num_parameters()
    if name.islower():
        assert differences(shape_given(f"model={name}"), shape) == []


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("deepseek-ai/DeepSeek-V3", 671, 37.6), ("Qwen/Qwen3-30B-A3B", 30.5, 3.35)],
)
def test_a_shipped_shape_is_found_by_its_name_on_the_hub_with_no_network(name, total, active):
    shape = shape_given(f"model={name}")
    assert [shape.params / 1e9, shape.active_params / 1e9] == pytest.approx([total, active], 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_FAMILIES)
def test_each_family_is_computed_and_exported_as_transformers_has_it(tmp_path, kind):
    ours = read_model(folder := save_tiny(tmp_path / "first", kind))[0]
    wanted = load_plainly(folder, ours.shape)(TOKENS)
    torch.testing.assert_close(ours.logits(TOKENS), wanted, atol=1e-5, rtol=0)
    for name, base in (("continued", folder), ("from its shape alone", None)):
        again = write_model(tmp_path / name, ours, base=base)
        assert read_config(again)["model_type"] == kind
        torch.testing.assert_close(load_plainly(again, ours.shape)(TOKENS), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "deepseek_v3",
            {"rope_interleave": False, "attention_bias": True, "n_group": 1, "topk_group": 1},
        ),
        ("deepseek_v2", {"q_lora_rank": 20, "topk_method": "greedy", "rope_scaling": None}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 7, "attention_bias": True}),
        (
            "qwen2",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 2,
                    "attention_factor": 1.5,
                    "truncate": False,
                    "beta_fast": 4,
                }
            },
        ),
    ],
)
def test_a_familys_other_settings_are_followed(tmp_path, kind, changes):
    ours = read_model(folder := save_tiny(tmp_path / "m", kind, **changes))[0]
    wanted = load_plainly(folder, ours.shape)(TOKENS)
    torch.testing.assert_close(ours.logits(TOKENS), wanted, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "deepseek_v3"])
def test_an_exams_packed_texts_get_their_own_logits_through_a_window_and_a_cache(tmp_path, kind):
    model = read_model(save_tiny(tmp_path / "m", kind))[0]
    stem, read, pack = tuple(range(1, 13)), reader_of(model), Pack()
    _, present = read(pack.row(pack.add((*stem, 20), 12)[-1:], TOKENS.device))
    texts = [(*stem, 21, 22, 23), (*stem, 24, 25, 26, 27, 28, 29, 30)]
    pack = pack.following(texts[0], 14, present)
    packed, _ = read(pack.row([pack.add(one, len(one) - 1)[-1] for one in texts], TOKENS.device))
    alone = [model.logits(torch.tensor([text]))[0, -1] for text in texts]
    torch.testing.assert_close(packed, torch.stack(alone))


@pytest.mark.parametrize(
    "shape",
    [MOE.model_copy(update={"scoring": "sigmoid"}), DENSE.model_copy(update={"up_bias": True})],
)
def test_a_shape_that_no_family_has_is_not_passed_off_as_one(tmp_path, shape):
    folder = write_model(tmp_path, model := untrained(shape).eval())
    assert read_config(folder)["model_type"] == "seatrial"
    torch.testing.assert_close(read_model(folder)[0].logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama3_1_8b", "attention_dropout", 0.1),
        ("llama3_1_8b", "partial_rotary_factor", 0.5),
        ("llama3_1_8b", "hidden_act", "relu"),
        ("llama3_1_8b", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("llama3_1_8b", "final_logit_softcapping", 30),
        ("llama3_1_8b", "model_type", "gemma2"),
        ("Mixtral-8x7B", "router_jitter_noise", 0.01),
        ("qwen2_5_72b", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("qwen2_5_72b", "layer_types", ["linear_attention"] * 80),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("TeleChat2-115B", "embed_layernorm", True),
    ],
)
def test_a_key_that_would_change_the_model_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(BadInput, match=key):
        shape_given(f"model={config_file(tmp_path, PUBLISHED[name] | {key: value})}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "lacks model_type"),
        ('{"model_type": "llama"}', "lacks 'num_attention_heads'"),
        ('{"model_type": "lla', "cannot be trained here"),
        ("[" * 100_000, "cannot be trained here"),
        (json.dumps(PUBLISHED["Mistral-7B"] | {"num_attention_heads": 0}), "do not go together"),
        (json.dumps(PUBLISHED["Mistral-7B"] | {"vocab_size": -1}), "vocab"),
        (json.dumps(PUBLISHED["Mistral-7B"] | {"num_hidden_layers": 10**12}), "num_hidden_layers"),
    ],
    ids=range(7),
)
def test_a_broken_config_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        shape_given(f"model={tmp_path}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_config_is_read_as_people_save_it_and_typed_keys_win(tmp_path, encoding):
    (folder := tmp_path / "模型 [1]").mkdir()
    config = PUBLISHED["deepseek_v3"] | {"_name_or_path": "/数据/深度求索的模型"}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    cut = shape_given("model.layers=5", f"model={folder}")
    assert (cut.layers, cut.expert_layers, cut.kv_rank) == (5, 2, 512)


def test_quantised_weights_are_refused_though_their_shape_is_not(tmp_path):
    config_file(tmp_path, PUBLISHED["deepseek_v3"])
    with pytest.raises(BadInput, match="quantization_config"):
        shape_in(tmp_path)
