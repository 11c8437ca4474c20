"""Imports DeepSpeed without its surprises."""

import sys
from functools import cache
from types import ModuleType
from typing import Any


@cache
def import_deepspeed() -> Any:
    """For a rank that has joined the others."""
    deepspeed = load_deepspeed()
    deepspeed.init_distributed()
    return deepspeed


@cache
def load_deepspeed() -> Any:
    # It imports these if it can, for features that we do not use, at a cost of seconds a rank.
    hidden = [name for name in ("mlflow", "transformers") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import deepspeed
    finally:
        for name in hidden:
            del sys.modules[name]
    # ZeRO imports these for an optimizer that is not ours, which loads all of torch's compiler.
    _stand_in("deepspeed.runtime.zero.muon.muon_optimizer", MuonWithAuxAdam=type("Muon", (), {}))
    _stand_in("deepspeed.runtime.zero.muon.original_muon", muon_update=None)
    # Else it compiles this op for a minute, and a killed build leaves a lock that hangs the next.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses fp16 on a device that is merely slow at it. Our backends say what they offer.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def _stand_in(name: str, **members: object) -> None:
    vars(module := ModuleType(name)).update(members)
    sys.modules.setdefault(name, module)
