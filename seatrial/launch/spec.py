"""Where workers run."""

from dataclasses import dataclass
from typing import Literal

from seatrial.core.spec import Positive, Spec


class BackendSpec(Spec):
    name: str = "cpu"
    """An installed backend. Set it as `backend=NAME`."""


class LauncherSpec(Spec):
    name: Literal["local"] = "local"
    """How ranks are started. Set it as `launcher=NAME`."""
    stop_seconds: Positive = 30
    """How long an interrupted worker has to write a checkpoint before it is killed."""


@dataclass(frozen=True)
class Cluster:
    backend: BackendSpec = BackendSpec()  # noqa: RUF009
    launcher: LauncherSpec = LauncherSpec()  # noqa: RUF009
