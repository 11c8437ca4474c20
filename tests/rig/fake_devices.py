"""`python fake_devices.py CASE...` traces each layout's passes on rank 0 and on the last of eight.

The tensors are on `meta`, which stands for an accelerator, and the process group is torch's fake.
It prints, for each case and set of kernels, the waits and the operators that met a host's tensor.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rig.layouts import job_named
from rig.plugin.host_waits import waits_by_caller
from seatrial.backends.kernels.cuda import cuda_kernels
from seatrial.backends.kernels.plain import DTYPES, Kernels
from seatrial.backends.kernels.portable import NORM_BY_HAND
from seatrial.distributed import mesh
from seatrial.model.decoder import Decoder
from seatrial.training.kernels import need_of

# Widths that a GPU's grouped matmul takes.
SIZES = {"layers": 4, "ffn": 64, "heads": 8, "kv_heads": 8}


class OnTheHost(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        given = tree_leaves((arguments, options))
        result = operator(*arguments, **options or {})
        tensors = (one for one in (*given, *tree_leaves(result)) if isinstance(one, torch.Tensor))
        # A number in a tensor of no dimensions goes to a device with the kernel's launch.
        if any(one.is_cpu and one.numel() and one.dim() for one in tensors):
            self.operators.add(str(operator))
        return result


def traced(case, of_a_gpu):
    job = job_named(f"{case} precision=bf16" if "precision" not in case else case, Path(), Path())
    capacity = {"capacity": None} if "ep=" in case or "tp=" in case else {}
    shape = job.shape.model_copy(update=SIZES | capacity)
    job = job.model_copy(update={"shape": shape})
    split, kernels = mesh.mesh_of(job.layout, shape, job.seq_len).split, Kernels()
    offered = [NORM_BY_HAND, *cuda_kernels(need_of(job, split, False), 9)] if of_a_gpu else []
    for kernel in reversed(offered):
        if (
            kernel.kind != "attention" and kernel.name != "efficient"
        ):  # `meta` has only the plain one
            setattr(kernels, kernel.kind, kernel.function)
    dtype, size = DTYPES[job.precision], (job.micro_batch, job.seq_len // job.layout.sequence_ranks)
    with torch.device("meta"):
        model, tokens = Decoder(shape, split, kernels).to(dtype), torch.empty(size, dtype=int)
        x = tokens if split.is_first else torch.empty(*size, shape.hidden, dtype=dtype)
    model.routing.start_bias(shape, x.device)
    model.documents += [[[0, 5], [0, 1, 9]]] * (job.document_end is not None)
    rows = tokens.numel() * shape.top_k // job.layout.tp**job.layout.tp_overlap

    def evenly(counts):
        return np.full(counts.shape, rows // shape.experts).tolist()

    with waits_by_caller(evenly) as waits, OnTheHost() as host:
        model(x.requires_grad_(not split.is_first), tokens).sum().backward()
        model.routing.take(shape, x.device)
    return {"waits": waits.total() / len(model.blocks), "on_host": sorted(host.operators)}


if __name__ == "__main__":
    found = {}
    for rank in (0, 7):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
        for case in sys.argv[1:]:
            for kernels in ("plain", "gpu"):
                found[f"{case}/{kernels}/{rank}"] = traced(case, kernels == "gpu")
        mesh._group.cache_clear()
        dist.destroy_process_group()
    print(json.dumps(found))
