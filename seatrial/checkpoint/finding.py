"""Finds a step's checkpoint, and shares out its files among the ranks, which verify them."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from seatrial.checkpoint.manifest import (
    MANIFEST_FILE,
    Manifest,
    await_checkpoint,
    name_of,
    parse_manifest,
    verified,
)
from seatrial.checkpoint.parts import Checkpoint, file_of
from seatrial.core.writing import sha256_of
from seatrial.distributed.pieces import everyones
from seatrial.distributed.rank import Rank

Fetch = Callable[[Manifest, str], Path | None]
"""Brings one of a checkpoint's files from elsewhere, if it can."""


def node_folder(root: Path, rank: Rank) -> Path:
    """A folder of its own, in case the disk is shared after all."""
    return root / f"node-{rank.place.node}"


def folders_on_node(root: Path) -> list[Path]:
    """A host may have had another number in an earlier attempt."""
    return [root, *sorted(root.glob("node-*"))]


def in_shared_folder(folder: Path, step: int, rank: Rank) -> Checkpoint | None:
    """None on every rank, if any part is damaged."""
    if rank.spans_nodes:
        await_checkpoint(folder, step, rank.index, rank.world)
    manifest = verified(folder, step, rank.index, rank.world)
    if not (all(everyones(bool(manifest), rank)) and manifest):
        return None
    own = [*manifest.sha256][rank.index :: rank.world]
    return Checkpoint(manifest, [folder / name for name in own], rank)


def on_own_disks(
    root: Path, step: int, rank: Rank, elsewhere: bytes | None, fetch: Fetch
) -> tuple[Checkpoint | None, bool]:
    """Also says whether a file was damaged. `elsewhere` is the manifest of what can be fetched."""
    seen: dict[bytes, dict[str, Path]] = {}
    for folder in (one / name_of(step) for one in folders_on_node(root)):
        if (file := folder / MANIFEST_FILE).exists():
            seen.setdefault(file.read_bytes(), {}).update({f.name: f for f in folder.iterdir()})
    told = {text: set(files) for text, files in seen.items() if rank.local_index == 0}
    told |= {elsewhere: set()} if elsewhere and elsewhere not in told else {}
    nodes, reports = zip(*everyones((rank.place.node, told), rank), strict=True)
    is_damaged = False
    for text in dict.fromkeys(text for report in reports for text in report):
        if not (manifest := parse_manifest(text, step)):
            is_damaged = True
            continue
        holders = {
            name: node
            for node, report in zip(nodes, reports, strict=True)
            for name in report.get(text, ())
        }
        files, has_rot = [], False
        for name in _own_files(manifest, holders, nodes, rank.index):
            found = seen.get(text, {}).get(name)
            if found and sha256_of(found) != manifest.sha256[name]:
                found, has_rot = None, True
            files.append(found or fetch(manifest, name))
        whole, rotten = zip(*everyones((all(files), has_rot), rank), strict=True)
        is_damaged |= any(rotten)
        if all(whole):
            return Checkpoint(manifest, [*filter(None, files)], rank), is_damaged
    return None, is_damaged


def _own_files(
    manifest: Manifest, holders: dict[str, int], nodes: tuple[int, ...], index: int
) -> Iterator[str]:
    """Each goes to the rank that wrote it, or else to the least busy on a node that has it."""
    writers = {file_of(Path(), rank).name: rank for rank in range(len(nodes))}
    taken = Counter[int]()
    for name in manifest.sha256:
        able = [rank for rank, node in enumerate(nodes) if node == holders.get(name, node)]
        reader = writers[name] if writers.get(name) in able else min(able, key=taken.__getitem__)
        taken[reader] += 1
        if reader == index:
            yield name
