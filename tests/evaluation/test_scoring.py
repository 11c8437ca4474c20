import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rig.data import prose
from rig.exams import FAMILIES, QUESTIONS, Plain, save_model, sit
from rig.jobs import MOE, PANGU
from rig.oracle import load_plainly, write_untrained
from seatrial.core.errors import BadInput
from seatrial.evaluation.huggingface import load_huggingface
from seatrial.evaluation.job import Question
from seatrial.stages.data.tokenizer import train_tokenizer

pytestmark = pytest.mark.slow

CHAT = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.mark.parametrize("kind", ["ours", *FAMILIES])
def test_log_probabilities_are_those_of_one_unpadded_pass_in_any_batch_and_order(tmp_path, kind):
    plain = Plain(folder := save_model(tmp_path / "model", kind))
    sittings = [sit(folder, batch_tokens=tokens) for tokens in (1, 150, 500, 10_000)]
    sittings.append(sit(folder, QUESTIONS[:1:-1])[::-1])
    for question, *answers in zip(QUESTIONS[2:], *sittings, strict=True):
        letters = plain.letters(answers[0].prompt)
        texts = [sum(plain.logprobs(f"{question.text}\n答案：", x)) for x in question.options]
        per_byte = [total / size for total, size in zip(texts, (2, 4, 3, 12), strict=True)]
        for answer in answers:
            assert answer.logprobs == pytest.approx(letters, abs=1e-4)
            assert answer.prediction == max(letters, key=letters.get)
            assert list(answer.cloze_logprobs.values()) == pytest.approx(texts, abs=1e-4)
            assert answer.cloze_prediction == "ABCD"[per_byte.index(max(per_byte))]


@pytest.mark.parametrize(("kind", "packs"), [("gpt2", True), ("qwen3", True), ("bloom", False)])
def test_a_model_that_can_take_a_packed_row_is_given_one(tmp_path, kind, packs):
    folder = save_model(tmp_path / "model", kind)
    lm = load_huggingface(folder, torch.device("cpu"), torch.float32)
    assert (lm.read.func.__name__ == "_read_packed") == packs


@pytest.mark.parametrize("shape", [MOE, PANGU], ids=["moe", "pangu"])
def test_every_architecture_can_sit_the_exam(tmp_path, shape):
    shape = shape.model_copy(update={"vocab": 300, "positions": 512 * shape.is_pangu})
    vocabulary = train_tokenizer([prose(0, 2000)], 300)
    vocabulary.save(tmp_path / "model")
    model = load_plainly(write_untrained(tmp_path / "model", shape, context=512), shape)
    for answer in sit(tmp_path / "model", shots=0, batch_tokens=200):
        tokens = torch.tensor([vocabulary.tokenizer.encode(answer.prompt).ids])
        logprobs = model(tokens)[0, -1].log_softmax(-1)
        letters = {x: logprobs[vocabulary.tokenizer.token_to_id(x)].item() for x in "ABCD"}
        assert answer.logprobs == pytest.approx(letters, abs=1e-4)


def test_lm_evals_space_is_scored_and_recorded(tmp_path):
    plain = Plain(folder := save_model(tmp_path / "model", "gpt2"))
    for answer in sit(folder, protocol="lm_eval"):
        assert answer.delimiter == " "
        assert answer.logprobs == pytest.approx(plain.letters(answer.prompt, " "), abs=1e-4)


def test_a_long_prompt_loses_whole_examples_before_it_loses_text(tmp_path):
    roomy = sit(save_model(tmp_path / "roomy", "gpt2"), shots=1)
    context = len(AutoTokenizer.from_pretrained(tmp_path / "roomy").encode(roomy[0].prompt))

    first, *longer = sit(save_model(tmp_path / "snug", "gpt2", context))
    assert (first.prompt, first.shots, first.truncated) == (roomy[0].prompt, 1, False)
    assert {(answer.shots, answer.truncated) for answer in longer} == {(0, False)}
    assert all(answer.truncated for answer in sit(save_model(tmp_path / "tight", "gpt2", 8)))


def test_each_rotations_choice_is_given_by_its_original_letter(tmp_path):
    folder = save_model(tmp_path / "model", "qwen3")
    rotated = sit(folder, rotations=True)
    for by in range(4):
        turned = [question.rotated(by) for question in QUESTIONS[2:]]
        for answer, alone, question in zip(rotated, sit(folder, turned), turned, strict=True):
            chosen = question.options["ABCD".index(alone.prediction)]
            assert QUESTIONS[0].options["ABCD".index(answer.rotations[by])] == chosen


def test_reasoning_is_greedy_and_if_it_names_no_answer_a_letter_stands_only_on_request(tmp_path):
    plain = Plain(folder := save_model(tmp_path / "model", "qwen3"))
    assert {one.prediction for one in sit(folder, reasoning_tokens=12, shots=1)} == {"?"}
    for answer in sit(folder, reasoning_tokens=12, shots=1, guess_unstated=True):
        assert answer.reasoning == plain.continued(answer.prompt, 12)
        letters = plain.letters(f"{answer.prompt}{answer.reasoning.rstrip()}\n所以答案是")
        assert answer.logprobs == pytest.approx(letters, abs=1e-4)
        assert (answer.stated, answer.prediction) == (False, max(letters, key=letters.get))


def test_a_chat_has_each_example_as_a_turn_and_a_questions_special_token_stays_text(tmp_path):
    folder = save_model(tmp_path / "model", "gpt2")
    with pytest.raises(BadInput, match="has no chat template"):
        sit(folder, chat=True)
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    file.write_text(json.dumps(settings | {"chat_template": CHAT}))
    plain, end = Plain(folder), settings["eos_token"]
    quoting = QUESTIONS[2].model_copy(update={"id": "q", "text": f"何为{end}？"})

    usual, quoted = sit(folder, [QUESTIONS[2], quoting], chat=True, shots=1)
    assert f"答案：{end}[assistant]A{end}[user]{QUESTIONS[2].text}" in usual.prompt
    assert usual.prompt.endswith(f"答案：{end}[assistant]")
    assert usual.logprobs == pytest.approx(plain.letters(usual.prompt), abs=1e-4)
    assert quoting.text in quoted.prompt
    assert quoted.logprobs != pytest.approx(plain.letters(quoted.prompt), abs=1e-4)


@pytest.mark.parametrize("kind", ["ours", "gpt2"])
def test_damaged_weights_are_bad_input(tmp_path, kind):
    folder = save_model(tmp_path / "model", kind)
    (folder / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(BadInput, match="cannot be loaded"):
        sit(folder)


def test_the_right_answers_bytes_are_those_that_were_scored_whatever_the_other_options(tmp_path):
    plain = Plain(folder := save_model(tmp_path / "model", "gpt2"))
    assert len(plain.tokenizer.encode("ab")) == 1
    asked = [
        Question(id=key, text="天a____", options=("b", "x", "y", "z"), answer=key) for key in "AB"
    ]
    merged, apart = sit(folder, asked)
    assert (merged.answer_bytes, apart.answer_bytes) == (2, 1)
    assert apart.answer_logprob == pytest.approx(sum(plain.logprobs("天a", "x")), abs=1e-4)


def test_nan_is_bad_input_but_in_training_only_leaves_no_score(tmp_path):
    folder = save_model(tmp_path / "model", "ours")
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: tensor * torch.nan for name, tensor in weights.items()}, file)
    with pytest.raises(BadInput, match="gives NaN"):
        sit(folder)
    assert sit(folder, may_give_nan=True) == []
