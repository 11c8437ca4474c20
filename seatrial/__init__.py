"""The sea trial for an LLM training cluster. Its functions are those of `seatrial.api`."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BadInput",
    "Pack",
    "Run",
    "RunFailed",
    "accept",
    "compare",
    "import_logs",
    "load",
    "plan",
    "redraw",
    "run",
]

if TYPE_CHECKING:
    from seatrial.api import (
        BadInput,
        Pack,
        Run,
        RunFailed,
        accept,
        compare,
        import_logs,
        load,
        plan,
        redraw,
        run,
    )
else:
    # Late, since every worker and every `--help` imports this file too.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
        return getattr(import_module("seatrial.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
