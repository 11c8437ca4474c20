import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from rig.jobs import TINY
from rig.oracle import write_untrained
from seatrial.model import huggingface, loss
from seatrial.model.huggingface import is_our_model
from seatrial.model.serving import read_model


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"kv_heads": 4},
        {"head_size": 16, "kv_heads": 1},
        {"rope_base": 500.0},
        {"tied": True},
        {"activation": "gelu"},
        {"experts": 4, "tied": True},
        {"experts": 4, "capacity": 0.5},
        {"experts": 3, "top_k": 1},
    ],
)
def test_transformers_loads_the_export_with_the_same_logits(tmp_path, changes):
    write_untrained(tmp_path, TINY.model_copy(update=changes))
    theirs, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    ours, _ = read_model(tmp_path)
    tokens = torch.randint(64, (2, 40), generator=torch.Generator().manual_seed(0))
    assert not any(loading.values())
    assert ours.shape.params == theirs.num_parameters()
    torch.testing.assert_close(ours.logits(tokens), theirs(tokens).logits, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_large_model_is_written_in_several_files_that_load_as_one(tmp_path, monkeypatch):
    whole, _ = read_model(write_untrained(tmp_path / "whole", TINY))
    monkeypatch.setattr(huggingface, "BYTES_A_FILE", 20_000)
    folder, tokens = write_untrained(tmp_path / "parts", TINY), torch.arange(9)[None]
    assert len(list(folder.glob("*.safetensors"))) > 3
    torch.testing.assert_close(read_model(folder)[0].logits(tokens), whole.logits(tokens))
    theirs = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    torch.testing.assert_close(theirs, whole.logits(tokens))


@pytest.mark.slow
def test_an_export_that_transformers_saved_again_is_left_to_transformers(tmp_path):
    write_untrained(tmp_path / "ours", TINY)
    AutoModelForCausalLM.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "again")
    assert is_our_model(tmp_path / "ours")
    assert not is_our_model(tmp_path / "again")


def test_the_chunked_loss_has_cross_entropys_value_and_gradients(monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS_ON_HOST", 1)
    torch.manual_seed(0)
    x, weight = torch.randn(700, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (700,))
    ours = loss.projected_cross_entropy(x, weight, targets)
    theirs = F.cross_entropy(x @ weight.T, targets)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(3 * ours, [x, weight]), torch.autograd.grad(3 * theirs, [x, weight])
    )
    with torch.no_grad():
        torch.testing.assert_close(loss.projected_cross_entropy(x, weight, targets), theirs)
