"""A published model goes on training. transformers judges its first step and its export."""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import seatrial
from seatrial.training.data_loader import Batches
from seatrial.training.job import TrainJob

TOLERANCE = 1e-4
USUAL = ("train.steps=30", "train.seq_len=256", "train.global_batch=4", "train.val_sequences=32")


@torch.no_grad()
def loss_of(model: Path, windows: torch.Tensor) -> float:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.stack([loaded(row, labels=row).loss for row in windows.split(1)]).mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as home:
        given = [f"train.init={arguments.model}", f"data.path={arguments.corpus}", f"home={home}"]
        lean = ["train.validations=1", "train.compile=false", "checkpoint.final=false"]
        out = Path(home, "run")
        seatrial.run(*given, *USUAL, *lean, *arguments.overrides, f"out={out}", command="train")
        (stored,) = json.loads((out / "train/attempts/1/jobs.json").read_bytes())["jobs"]
        batches = Batches(job := TrainJob.model_validate(stored))
        with (out / "train/steps.csv").open() as file:
            ours = float(next(csv.DictReader(file))["loss"])
        theirs = loss_of(job.start, batches.train(1))
        before, after = (
            loss_of(one, batches.validation()) for one in (job.start, job.export.folder)
        )
    print(f"The first loss is {ours:.6f}, and transformers' {theirs:.6f}.")
    print(f"By transformers, held-out loss was {before:.3f}, and the export's is {after:.3f}.")
    return not (abs(ours / theirs - 1) < TOLERANCE and after < before)


if __name__ == "__main__":
    sys.exit(main())
