"""A plain torch loop over transformers' own model: what every layout must reproduce."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from seatrial.core.schedule import lr_at
from seatrial.model.decoder import Decoder
from seatrial.model.huggingface import write_model
from seatrial.model.weights import initial_weight
from seatrial.worker.batches import Batches


@dataclass
class Reference:
    losses: list
    norms: list
    val_loss: float
    model: torch.nn.Module


def write_untrained(folder, shape, seed=1, context=64):
    folder.mkdir(parents=True, exist_ok=True)
    weights = [
        (name, initial_weight(name, weight.shape, shape, seed))
        for name, weight in Decoder(shape).named_parameters()
    ]
    write_model(folder, shape, context, weights, eos=0)
    return folder


def train_plainly(job, folder):
    model = AutoModelForCausalLM.from_pretrained(write_untrained(folder, job.shape, job.seed))
    spec = job.optimizer
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight], "weight_decay": spec.weight_decay if weight.ndim > 1 else 0}
            for weight in model.parameters()
        ],
        betas=(spec.beta1, spec.beta2),
    )

    def loss_on(windows):
        logits = model(windows[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    batches, losses, norms = Batches(job), [], []
    for step in range(1, job.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = lr_at(step, job.steps, job.lr, spec)
        loss = loss_on(batches.train(step))
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return Reference(losses, norms, loss_on(batches.validation()).item(), model)
