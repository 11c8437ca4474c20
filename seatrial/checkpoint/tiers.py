"""Checkpoint tiers, as the launcher sees them: the local folder, and durable copies.

It makes the copies on one machine, and where the nodes cannot reach the durable tier.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from seatrial.checkpoint.durable import Damaged, DurableFolder, no_copy
from seatrial.checkpoint.manifest import (
    MANIFEST_FILE,
    Checkpointing,
    CheckpointSpec,
    await_checkpoint,
    name_of,
    parse_manifest,
    steps_in,
    verified,
)
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import Event, Warned
from seatrial.core.messages import tr
from seatrial.core.secrets import redact
from seatrial.core.spec import Record
from seatrial.core.writing import folder_in_one_piece, write_atomically
from seatrial.files.visibility import LAG_SECONDS

TIERS_FILE = "tiers.json"


class DurableTier:
    def __init__(
        self, url: str, name: str, local: Path, keep: int, is_remote: bool = False
    ) -> None:
        """With `is_remote`, other hosts write the local tier."""
        self._is_remote = is_remote
        self._is_known_empty = self._has_held = False
        self.folder, self._local, self._keep = DurableFolder(url, name), local, keep
        self._wanted: int | None = None
        self._changed = threading.Condition()
        self._is_copying = False
        self.problems: list[str] = []
        threading.Thread(target=self._serve, name="durable", daemon=True).start()

    def offer(self, step: int) -> None:
        """If a copy is under way, only the newest step that was offered follows it."""
        with self._changed:
            self._wanted = step
            self._changed.notify_all()

    def finish(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted is None and not self._is_copying, seconds)

    def restore(
        self, note: Callable[[Event], None], had_saved: bool = False, may_fetch: bool = True
    ) -> bool:
        """Fetches the newest whole copy, if the local tier has nothing whole that is as new.

        Says whether it fetched one. `had_saved` means that an earlier command made a checkpoint.
        """
        try:
            copied = self._copies(is_one_expected=had_saved or self._has_held)
            self._is_known_empty = not copied
            self._has_held |= bool(copied)
            if (had_saved or self._has_held) and not (copied or self._has_whole_here()):
                raise RunFailed(
                    "This run has saved before, and neither tier shows a checkpoint of it now. "
                    "Check that checkpoint.durable is mounted, or set it to null to start from "
                    "step 0."
                )
            for step in sorted({*copied, *steps_in(self._local)}, reverse=True) * may_fetch:
                if step < min(copied, default=step + 1) or self._is_whole_here(step):
                    return False
                if step in copied and self._fetched(step, note):
                    return True
        except (BadInput, RunFailed):
            raise
        except Exception as error:  # each file system has errors of its own
            reason = redact(tr("The durable checkpoints cannot be read: {}", error))
            if not ((self._is_known_empty and not had_saved) or self._has_whole_here()):
                raise RunFailed(
                    "{}. There is no local one, and the run was not started from step 0. Mend "
                    "checkpoint.durable, or set it to null.",
                    reason,
                ) from None
            note(Warned(message=reason))
        return False

    def _copies(self, is_one_expected: bool) -> list[int]:
        """What the nodes have just written may take a while to show here, in either tier."""
        deadline = time.monotonic() + LAG_SECONDS * (is_one_expected and self._is_remote)
        while not (copied := self.folder.steps()) and time.monotonic() < deadline:
            if steps_in(self._local):
                break
            time.sleep(1)
        return copied

    def _has_whole_here(self) -> bool:
        return any(map(self._is_whole_here, steps_in(self._local)))

    def _is_whole_here(self, step: int) -> bool:
        folder = self._local / name_of(step)
        if self._is_remote and folder.exists():
            await_checkpoint(folder, step)
        return verified(folder, step) is not None

    def _fetched(self, step: int, note: Callable[[Event], None]) -> bool:
        name, folder = name_of(step), self._local / name_of(step)
        if folder.exists():
            message = tr("The checkpoint {} is damaged in the local tier.", name)
            note(Warned(message=message, alarm="damaged_checkpoint", step=step))
        try:
            with folder_in_one_piece(folder) as draft:
                (draft / MANIFEST_FILE).write_bytes(text := self.folder.manifest(step) or b"")
                for file in manifest.sha256 if (manifest := parse_manifest(text, step)) else ():
                    self.folder.get(step, file, draft / file)
                if not verified(draft, step):
                    raise Damaged
        except (Damaged, FileNotFoundError):
            message = tr("The durable copy of {} is damaged and was passed over.", name)
            note(Warned(message=message, alarm="damaged_checkpoint", step=step))
            self.folder.remove(step)  # so that it never counts among those that are kept
            return False
        note(Warned(message=tr("The checkpoint {} was fetched from the durable tier.", name)))
        return True

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted is not None)
                step, self._wanted, self._is_copying = self._wanted or 0, None, True
            try:
                self._copy(step)
            except Exception as error:
                # One that the local tier has already let go has a newer one behind it.
                if (self._local / name_of(step)).exists() or steps_in(self._local)[:1] < [step]:
                    self.problems.append(no_copy(step, error))
            with self._changed:
                self._is_copying = False
                self._changed.notify_all()

    def _copy(self, step: int) -> None:
        folder = self._local / name_of(step)
        self._is_known_empty = False
        if self._is_remote and steps_in(self._local)[:1] <= [step]:
            await_checkpoint(folder, step)
        text = (folder / MANIFEST_FILE).read_bytes()
        if not (manifest := parse_manifest(text, step)):
            raise Damaged
        if self.folder.manifest(step) == text:
            return
        self.folder.begin(step)
        with ExitStack() as stack:
            # All at once: an open file outlives the local tier's retention.
            sources = {
                name: stack.enter_context((folder / name).open("rb")) for name in manifest.sha256
            }
            for name, source in sources.items():
                self.folder.put(manifest, name, source)
        self.folder.commit(step, text, self._keep)
        self._has_held = True


class Tiers(Record):
    format: Literal[1] = 1
    name: str
    local: Path | None = None

    def folder(self, out: Path) -> Path:
        return self.local / self.name if self.local else out / "checkpoints"


def settled_tiers(spec: CheckpointSpec, new_name: str, out: Path) -> Checkpointing:
    """Where a run's checkpoints go. It keeps its first name, even if `out` has moved."""
    file = out / TIERS_FILE
    before = Tiers.model_validate_json(file.read_bytes()) if file.exists() else Tiers(name=new_name)
    now = Tiers(name=before.name, local=spec.local)
    if steps_in(old := before.folder(out))[:1] > steps_in(new := now.folder(out))[:1]:
        raise BadInput(
            "This run's checkpoints are in {}. Move them to {}, or set checkpoint.local={}.",
            old,
            new,
            before.local or "null",
        )
    write_atomically(file, now.model_dump_json())
    return Checkpointing(folder=new, name=now.name, **spec.model_dump())
