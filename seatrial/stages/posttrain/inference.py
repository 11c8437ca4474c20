"""On the ranks: scores, embeds or continues texts. Each part's answers are a file."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import torch

from seatrial.backends.kernels.plain import DTYPES
from seatrial.core.events import Finished, Scored
from seatrial.core.writing import write_records
from seatrial.distributed.rank import Rank
from seatrial.evaluation.inference import Continuation, log_probabilities, sample
from seatrial.evaluation.language_model import LanguageModel, reader_of
from seatrial.evaluation.scoring import what_is_left
from seatrial.launch.job_file import AskJob
from seatrial.model.config import shape_in
from seatrial.model.decoder import Decoder
from seatrial.model.serving import files_source, in_step, is_worth_sharding, loaded
from seatrial.training.data_loader import padded, text_scores
from seatrial.training.dataset import Answer, Text

_EMBEDDING_SIZE, _TOKENS_A_PASS = 64, 512


@torch.no_grad()
def ask(job: AskJob, rank: Rank) -> None:
    places = job.parts
    parts = what_is_left([*places], lambda file: file, rank)
    lines = job.texts.read_bytes().splitlines()
    shape, dtype = shape_in(job.model)[0], DTYPES[job.precision]
    among = rank if is_worth_sharding(shape, dtype, rank, None) else None
    model = loaded(shape, files_source(job.model, shape), rank.device, dtype, among)
    answer = _sampler(job, model, rank) if job.samples else partial(_scored, job, model, rank)
    mine = parts[rank.index :: rank.world]
    with in_step(model if among else None, rank):
        for done, file in enumerate(mine, 1):
            texts = [Text.model_validate_json(lines[n]) for n in places[file]]
            if job.choices:
                write_records(file, _weighed(job, model, rank, texts))
            else:
                write_records(file, [*map(answer, texts, places[file])])
            rank.emit(Scored(job=job.name, done=done, total=len(mine)))
    while not all(file.exists() for file in parts):  # a collective would time out
        time.sleep(0.1)
    rank.emit(Finished(job=job.name, status="ok"))


def _scored(job: AskJob, model: Decoder, rank: Rank, text: Text, _: int) -> Answer:
    features = model(padded([text], 0, rank.device))
    score = text_scores([text], features, model.head, model.shape.is_scorer).item()
    rank.heartbeat.progress()
    if not job.embeds:
        return Answer(score=score)
    # A fixed random projection keeps distances, and keeps the files small.
    lots = torch.Generator().manual_seed(0)
    projection = torch.randn(model.shape.hidden, _EMBEDDING_SIZE, generator=lots)
    prompt = features[0, : text.replies[-1][0]].float().mean(0).cpu()
    return Answer(score=score, embedding=(prompt @ projection).tolist())


def _weighed(job: AskJob, model: Decoder, rank: Rank, texts: Sequence[Text]) -> list[Answer]:
    """What the texts begin with alike, such as a list of categories, is computed once."""
    lm = LanguageModel(0, rank.device, lambda *_: [], str, [], job.ends, reader_of(model))
    rows = [
        [Continuation((*text.tokens, *choice), len(choice), False) for choice in job.choices]
        for text in texts
    ]
    found = log_probabilities(lm, chain(*rows), _TOKENS_A_PASS, rank.heartbeat.progress)
    return [Answer(choices=[found[one] for one in row]) for row in rows]


def _sampler(job: AskJob, model: Decoder, rank: Rank) -> Callable[[Text, int], Answer]:
    def answer(text: Text, place: int) -> Answer:
        lots = torch.Generator().manual_seed(job.seed << 31 ^ place)

        def draw(logits: torch.Tensor) -> list[int]:
            rank.heartbeat.progress()
            chances = (logits.float().cpu() / job.temperature).nan_to_num().softmax(-1)
            return torch.multinomial(chances, 1, generator=lots)[:, 0].tolist()

        limit = min(job.max_new_tokens, job.context - len(text.tokens))
        prompt = tuple(text.tokens)
        return Answer(
            samples=sample(
                reader_of(model), prompt, job.samples, limit, job.ends, draw, rank.device
            )
        )

    return answer
