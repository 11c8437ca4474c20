"""A plain torch loop in one process, over a model that is not ours: what layouts must reproduce."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from rig.families import load_telechat
from seatrial.distributed.layout import Layout
from seatrial.distributed.mesh import Split
from seatrial.model.config import exported_config, read_config
from seatrial.model.decoder import Decoder
from seatrial.model.huggingface import ModelWriter
from seatrial.model.parameters import bias_names, initial_weight, local_parameters, tensor_sizes
from seatrial.training.data_loader import Batches
from seatrial.training.job import lr_at


def untrained(shape, layout=None, seed=1):
    model, sizes = Decoder(shape, Split(layout or Layout())), tensor_sizes(shape)
    model.routing.start_bias(shape, torch.device("cpu"))
    for local in local_parameters(model):
        drawn = [initial_weight(name, sizes[name], shape, seed) for name in local.names]
        local.parameter.data = torch.stack(drawn).view(local.size)
    return model


def write_model(folder, model, context=64, base=None):
    """As an export does, in one process."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = ModelWriter(model.shape, exported_config(model.shape, context, base, {"end": 0}))
    tensors = {name: model.routing.bias[layer] for name, layer in bias_names(model.shape).items()}
    for local in local_parameters(model):
        weight = local.parameter.data
        tensors |= zip(local.names, weight if local.is_expert else [weight], strict=True)
    for file, names in writer.files.items():
        writer.write_file(folder / file, map(tensors.get, names).__next__)
    writer.describe(folder)
    return folder


def write_untrained(folder, shape, seed=1, context=64):
    return write_model(folder, untrained(shape, None, seed), context)


class Stock(torch.nn.Module):
    """transformers' model. It has no capacity, so a hook zeroes the gates past it."""

    def __init__(self, folder, shape):
        from transformers import AutoModelForCausalLM

        super().__init__()
        is_telechat = read_config(folder)["model_type"] == "telechat"
        load = load_telechat if is_telechat else AutoModelForCausalLM.from_pretrained
        self.shape, self.model = shape, load(folder)
        self.balances, self.drops, self.loads = [], [], {}
        for layer in self.model.model.layers:
            if router := getattr(layer.mlp, "gate", None):
                router.register_forward_hook(self.ration)

    def forward(self, tokens, document_end=None):
        self.length, self.balances, self.drops = tokens.shape[1], [], []
        if document_end is None:
            return self.model(tokens).logits
        document = (is_end := tokens == document_end).cumsum(1) - is_end.long()
        sees = (document[:, :, None] == document[:, None, :]).tril()
        sees = sees.triu(1 - (self.shape.window or self.length))
        return self.model(tokens, attention_mask=sees[:, None]).logits

    def ration(self, router, inputs, outputs):
        logits, gates, chosen = outputs
        experts, k = self.shape.experts, self.shape.top_k
        if not self.training:
            return outputs
        self.balances += map(self.balance, logits.split(self.length), chosen.split(self.length))
        self.loads[router] = chosen.flatten().bincount(minlength=experts).float()
        limit = math.ceil((self.shape.capacity or experts) * self.length * k / experts)
        kept = []
        for sequence in chosen.view(-1, self.length * k).tolist():
            kept += [
                sequence[: at + 1].count(expert) <= limit for at, expert in enumerate(sequence)
            ]
        self.drops.append(kept.count(False) / len(kept))
        return logits, gates * torch.tensor(kept).view_as(gates), chosen

    def balance(self, logits, chosen):
        """Mixtral's, or equations 17 to 20 of DeepSeek-V3's report."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        experts, k = self.shape.experts, self.shape.top_k
        if not self.shape.kv_rank:
            return load_balancing_loss_func((logits,), experts, k) / k
        scores = logits.sigmoid() if self.shape.scoring == "sigmoid" else logits.exp()
        shares = F.normalize(scores, p=1, dim=1).mean(0)
        return experts / chosen.numel() * shares[chosen].sum()

    def move_biases(self):
        for router, load in self.loads.items() if self.shape.bias_rate else ():
            router.e_score_correction_bias[load > load.mean()] -= self.shape.bias_rate
            router.e_score_correction_bias[load < load.mean()] += self.shape.bias_rate


class PlainPangu(torch.nn.Module):
    """PanGu-α as its paper has it, on torch's own multi-head attention."""

    balances = drops = ()

    def __init__(self, folder, shape):
        super().__init__()
        self.shape = shape
        tensors = load_file(folder / "model.safetensors")
        self.weights = {
            name: torch.nn.Parameter(tensor.clone()) for name, tensor in tensors.items()
        }
        self.registered = torch.nn.ParameterList(self.weights.values())

    def forward(self, tokens):
        w, length, width = self.weights, tokens.shape[1], self.shape.hidden
        future = torch.ones(length, length, dtype=torch.bool).triu(1)

        def pair(name):
            return w[f"blocks.{layer}.{name}.weight"], w[f"blocks.{layer}.{name}.bias"]

        x = (w["embed.weight"][tokens] + w["positions.weight"][:length]).transpose(0, 1)
        for layer in range(self.shape.layers):
            if layer < self.shape.layers - 1:
                query = text = F.layer_norm(x, [width], *pair("attention_norm"))
                inward = pair("attention.qkv")
            else:
                x = F.layer_norm(x, [width], *pair("entry_norm"))
                text = F.layer_norm(x, [width], *pair("attention_norm"))
                query = w[f"blocks.{layer}.attention.queries.weight"][:length, None].expand_as(x)
                inward = map(torch.cat, zip(pair("attention.q"), pair("attention.kv"), strict=True))
            mixed, _ = F.multi_head_attention_forward(
                *(query, text, text, width, self.shape.heads, *inward, None, None, False, 0.0),
                *pair("attention.out"),
                attn_mask=future,
            )
            x = x + mixed
            inner = F.linear(F.layer_norm(x, [width], *pair("ffn_norm")), *pair("ffn.up"))
            x = x + F.linear(F.gelu(inner, approximate="tanh"), *pair("ffn.down"))
        return x.transpose(0, 1) @ w["embed.weight"].T


def load_plainly(folder, shape):
    return (PlainPangu if shape.is_pangu else Stock)(folder, shape).eval()


@dataclass
class Reference:
    model: torch.nn.Module
    losses: list
    norms: list
    balances: list
    drops: list
    val_loss: float = math.nan


def train_plainly(job, folder):
    model = load_plainly(
        job.start or write_untrained(folder, job.shape, job.seed), job.shape
    ).train()
    spec = job.optimizer
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight], "weight_decay": spec.weight_decay if weight.ndim > 1 else 0}
            for weight in model.parameters()
        ],
        betas=(spec.beta1, spec.beta2),
    )

    def loss_on(windows):
        masking = () if job.document_end is None else (job.document_end,)
        logits = model(windows[:, :-1], *masking)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    batches, reference = Batches(job), Reference(model, [], [], [], [])
    for step in range(1, job.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = lr_at(step, job.steps, job.lr, spec)
        loss = loss_on(batches.train(step))
        reference.losses.append(loss.item())
        if model.balances:
            balance = torch.stack(model.balances).mean()
            loss = loss + job.shape.aux_weight * balance
            reference.balances.append(balance.item())
            reference.drops.append(sum(model.drops) / len(model.drops))
        loss.backward()
        reference.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip).item())
        optimizer.step()
        optimizer.zero_grad()
        if model.balances:
            model.move_biases()
    model.eval()
    reference.val_loss = loss_on(batches.validation()).item()
    return reference
