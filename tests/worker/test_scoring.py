import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from rig.data import prose
from rig.jobs import MOE, PANGU, TINY
from rig.oracle import load_plainly, write_untrained
from seatrial.backends.cpu import CpuBackend
from seatrial.core.errors import BadInput
from seatrial.core.exam import Prediction, Prompting, Question, Subject
from seatrial.core.jobs import ScoreJob
from seatrial.stages.data.tokenizer import train_tokenizer
from seatrial.worker.examinees import Examinee
from seatrial.worker.likelihood import continuations
from seatrial.worker.rank import Rank
from seatrial.worker.scoring import score

QUESTIONS = [
    Question(
        id=str(n), text=prose(n, 3 + 4 * n), options=("NA", "1.50", "天", "宇宙洪荒"), answer="A"
    )
    for n in range(7)
]
SUBJECT = Subject(
    handle="s", name="天文", category=None, examples=QUESTIONS[:2], questions=QUESTIONS[2:]
)


def save_model(folder, kind, context=1024):
    vocabulary = train_tokenizer([prose(0, 2000)], 300)
    vocabulary.save(folder)
    if kind == "ours":
        return write_untrained(folder, TINY.model_copy(update={"vocab": 300}), context=context)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=300, n_positions=context, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def sit(model, shots=2, batch_tokens=2048):
    job = ScoreJob(
        name="eval",
        model=model,
        subjects=[SUBJECT],
        prompting=Prompting(shots=shots, subject_names="chinese"),
        batch_tokens=batch_tokens,
        predictions=model.parent / "predictions.jsonl",
    )
    score(job, Rank(CpuBackend(), torch.device("cpu"), lambda event: None))
    return [
        Prediction.model_validate_json(line) for line in job.predictions.read_bytes().splitlines()
    ]


@pytest.mark.parametrize("kind", ["ours", "gpt2"])
@pytest.mark.parametrize("batch_tokens", [1, 1500, 10_000])
def test_log_probabilities_are_those_of_one_unpadded_pass(tmp_path, kind, batch_tokens):
    folder = save_model(tmp_path / "model", kind)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def plainly(prompt, option):
        start, tokens = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + option)
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return sum(logprobs[at - 1, tokens[at]].item() for at in range(start, len(tokens)))

    for answer, question in zip(sit(folder, 2, batch_tokens), SUBJECT.questions, strict=True):
        letters = {letter: plainly(answer.prompt, letter) for letter in "ABCD"}
        texts = [plainly(f"{question.text}\n答案：", option) for option in question.options]
        per_byte = [total / size for total, size in zip(texts, (2, 4, 3, 12), strict=True)]
        assert answer.logprobs == pytest.approx(letters, abs=1e-4)
        assert answer.prediction == max(letters, key=letters.get)
        assert list(answer.cloze_logprobs.values()) == pytest.approx(texts, abs=1e-4)
        assert answer.cloze_prediction == "ABCD"[per_byte.index(max(per_byte))]


@pytest.mark.parametrize("shape", [MOE, PANGU], ids=["moe", "pangu"])
def test_every_architecture_can_sit_the_exam(tmp_path, shape):
    shape = shape.model_copy(update={"vocab": 300, "positions": 512 * shape.is_pangu})
    vocabulary = train_tokenizer([prose(0, 2000)], 300)
    vocabulary.save(tmp_path / "model")
    model = load_plainly(write_untrained(tmp_path / "model", shape, context=512), shape)
    for answer in sit(tmp_path / "model", shots=0):
        logprobs = model(torch.tensor([vocabulary.tokenizer.encode(answer.prompt).ids]))[
            0, -1
        ].log_softmax(-1)
        letters = {x: logprobs[vocabulary.tokenizer.token_to_id(x)].item() for x in "ABCD"}
        assert answer.logprobs == pytest.approx(letters, abs=1e-4)


def test_a_long_prompt_loses_whole_examples_before_it_loses_text(tmp_path):
    roomy = sit(save_model(tmp_path / "roomy", "gpt2"), shots=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "roomy")
    context = len(tokenizer.encode(roomy[0].prompt))

    first, *longer = sit(save_model(tmp_path / "snug", "gpt2", context))
    assert (first.prompt, first.shots, first.truncated) == (roomy[0].prompt, 1, False)
    assert {(answer.shots, answer.truncated) for answer in longer} == {(0, False)}
    assert all(answer.truncated for answer in sit(save_model(tmp_path / "tight", "gpt2", 8)))


def test_the_letter_that_really_follows_the_prompt_is_scored():
    vocab = {"▁": 0, "：": 1, "A": 2, "B": 3, "▁A": 4, "▁B": 5}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "A"), ("▁", "B")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    examinee = Examinee(100, lambda text: tokenizer.encode(text).ids, [], None)
    assert tokenizer.encode("A").ids == [4]
    assert [(c.tokens[-1], c.scored) for c in continuations(examinee, "：", "AB")] == [
        (2, 1),
        (3, 1),
    ]


def test_options_stay_comparable_when_one_merges_with_the_prompt():
    tokenizer = Tokenizer(models.BPE({"x": 0, "：": 1, "A": 2, "B": 3, "：A": 4}, [("：", "A")]))
    examinee = Examinee(100, lambda text: tokenizer.encode(text).ids, [], None)
    assert [c.tokens[-c.scored :] for c in continuations(examinee, "x：", "AB")] == [(4,), (1, 3)]


@pytest.mark.parametrize("kind", ["ours", "gpt2"])
def test_damaged_weights_are_bad_input(tmp_path, kind):
    folder = save_model(tmp_path / "model", kind)
    (folder / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(BadInput, match="cannot be loaded"):
        sit(folder)
