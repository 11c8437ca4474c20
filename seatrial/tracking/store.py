"""Where MLflow keeps its runs: the user's server, or SQLite in `home`."""

import os
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock


def users_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(home: Path) -> str:
    # Only what a URL would misread is escaped: MLflow makes the parent folder from this string.
    path = "".join(quote(char) if char in "%?#" else char for char in str(home / "mlflow.db"))
    return users_uri() or f"sqlite:///{path}"


def artifact_location(home: Path) -> str | None:
    """Unless told, a database store would put artifacts in the working directory."""
    served = not tracking_uri(home).startswith(("sqlite", "postgresql", "mysql", "mssql"))
    return None if served else (home / "mlartifacts").as_uri()


def creation_lock(home: Path) -> FileLock:
    """Processes that create one SQLite store at once crash in its migrations."""
    home.mkdir(parents=True, exist_ok=True)
    return FileLock(home / ".mlflow.lock")
