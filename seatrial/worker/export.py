"""The trained model, with its tokenizer, as a Hugging Face folder."""

import json
import shutil

from seatrial.core.files import folder_in_one_piece
from seatrial.core.jobs import Export, TrainJob
from seatrial.model.huggingface import write_model
from seatrial.worker import state
from seatrial.worker.engine import Engine
from seatrial.worker.rank import Rank


def export(engine: Engine, rank: Rank, job: TrainJob, spec: Export) -> None:
    weights = state.tensors_of(engine, "weight")
    if rank.index:
        for _ in weights:  # gathering them takes every rank
            pass
        return
    with folder_in_one_piece(spec.folder) as folder:
        eos = None
        if spec.tokenizer:
            shutil.copytree(spec.tokenizer, folder, dirs_exist_ok=True)
            eos_token = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
            added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
            eos = next(token["id"] for token in added if token["content"] == eos_token)
        write_model(folder, job.shape, job.seq_len, weights, eos)
