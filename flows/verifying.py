"""`seatrial verify`: checks a pack's checksums and signatures, and judges its evidence again."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from seatrial.compose.spec import compose, key_of_override
from seatrial.core.errors import BadInput, NewerFormat, first_line
from seatrial.core.installed import version_of
from seatrial.core.messages import localized, message_of, tr
from seatrial.core.results import REPORT_FILE, RESULT_FILE, Language, Result
from seatrial.core.spec import users_path
from seatrial.core.writing import sha256_of
from seatrial.report.acceptance import print_acceptance
from seatrial.report.certificate import certificate_html
from seatrial.report.summary import plain_console, print_wrapped
from seatrial.stages.acceptance import signing
from seatrial.stages.acceptance.contract import read_contract, standard_workloads
from seatrial.stages.acceptance.evidence import is_inside
from seatrial.stages.acceptance.pack import (
    CHECKSUM_FILE,
    Contents,
    alterations,
    evidence_digest,
    shown,
    unpacked,
)
from seatrial.stages.acceptance.record import (
    AGENDA_FILE,
    CONTRACT_FILE,
    RUNS_FOLDER,
    Acceptance,
    Agenda,
    terms_key,
)
from seatrial.stages.acceptance.stage import judge_pack
from seatrial.stages.importing.record import Workload
from seatrial.stages.importing.workload import sizes_of
from seatrial.stages.verdict.imported_terms import work_differences
from seatrial.stages.verdict.record import VERDICT_FILE
from seatrial.trial.inputs import git_commit, possible_shapes

# Another numpy or processor may sum in another order.
_TOLERANCE, _NEAR_ZERO = 1e-6, 1e-9
_MOST_PRINTED = 20
_FACTS = (
    *("verdict", "cluster", "buyer", "vendor", "devices"),
    *("began", "ended", "seatrial", "contract_sha256"),
)
_FIGURES = (
    *("number", "metric", "workload", "devices", "hours", "bound", "limit", "share"),
    *("outcome", "value", "low", "high", "margin", "basis", "run"),
)
_IN_EVERY_VERSION: dict[str, Any] = dict.fromkeys(_FACTS, True) | {
    "clauses": {"__all__": {*_FIGURES}}
}


@dataclass
class _Verification:
    alterations: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    """How it differs from the contract and the signers that were asked for."""
    ignored: list[str] = field(default_factory=list)
    signatures: dict[str, list[str]] = field(default_factory=dict)
    """The good ones by fingerprint, each with the given signers whose it is."""
    unchecked_signatures: list[str] = field(default_factory=list)
    digest: str | None = None
    made_by: str | None = None
    is_page_rendered: bool = False
    acceptance: Acceptance | None = None
    """As it was judged just now."""

    @property
    def holds(self) -> bool:
        return not (self.alterations or self.mismatches)


def made_by() -> str:
    """This installation's version and commit, as a pack records them."""
    version, commit = version_of("seatrial") or "unknown", git_commit()
    if commit == "unknown":
        return version
    return f"{version} ({commit[:12]}{'-dirty' * commit.endswith('-dirty')})"


def verify(
    pack: str,
    signers: Sequence[str] = (),
    contract: str | None = None,
    sign: str | None = None,
    as_json: bool = False,
) -> int:
    """Returns 0 if the pack is intact, whatever its answer, and 1 if not."""
    path = users_path(pack)
    if not (os.path.isdir(path) or os.path.isfile(path)):  # noqa: PTH112, PTH113 (never raise)
        raise BadInput("{} was not found. Give a pack's folder, or its zip file.", pack)
    if sign and not path.is_dir():
        raise BadInput("An archive cannot be signed. Unpack {}, and sign its folder.", pack)
    wanted = [one for file in signers for one in signing.read_signers(users_path(file))]
    try:
        agreed = sha256_of(users_path(contract)) if contract else None
        with ExitStack() as stack:
            folder = path if path.is_dir() else stack.enter_context(unpacked(path))
            _check_is_finished(folder, pack)
            found = _examine(folder, wanted)
            if agreed and not found.alterations and sha256_of(folder / CONTRACT_FILE) != agreed:
                found.mismatches.append(tr("Its contract is not the file {}.", contract))
    except OSError as error:
        raise BadInput("{} cannot be read: {}.", error.filename or pack, error.strerror) from None
    if sign and found.holds:
        found.signatures.setdefault(signing.sign(path, users_path(sign), may_ask=True), [])
    if as_json:
        print(json.dumps(_as_json(found), ensure_ascii=False))
    else:
        _print(found, Path(pack), was_to_sign=bool(sign))
    return 0 if found.holds else 1


def check_intact(folder: Path) -> None:
    if alterations := _examine(folder, ()).alterations:
        raise BadInput("The pack in {} was altered. {} Choose another out.", folder, alterations[0])


def _check_is_finished(folder: Path, given: str) -> None:
    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    def mentions(name: str, words: bytes) -> bool:
        if not (folder / name).is_file():
            return False
        with (folder / name).open("rb") as file:
            return words in file.read(2**16)

    # A comparison has a verdict.json too, and a bundle may have checksums.
    is_acceptance = has(AGENDA_FILE) or mentions(VERDICT_FILE, b'"acceptance"')
    if not (is_acceptance or mentions(CHECKSUM_FILE, f"  {AGENDA_FILE}\n".encode())):
        raise BadInput("{} is not a pack. Give the folder that `seatrial accept` wrote.", given)
    if not (has(CHECKSUM_FILE) or has(VERDICT_FILE)):
        raise BadInput(
            "{} is unfinished. Give `seatrial accept` the same command again to carry on.", given
        )


def _examine(folder: Path, signers: Sequence[signing.Signer]) -> _Verification:
    contents = Contents.of(folder)
    found = _Verification([*alterations(folder, contents)], ignored=contents.litter)
    is_whole = not found.alterations
    if CHECKSUM_FILE not in contents.irregular and (folder / CHECKSUM_FILE).is_file():
        _check_signatures(folder, contents, signers, found)
    if is_whole:
        found.digest = evidence_digest(folder)
        with _without_litter(folder, contents) as clean:
            found.alterations += _judge_again(clean, found)
    return found


def _check_signatures(
    folder: Path, contents: Contents, signers: Sequence[signing.Signer], found: _Verification
) -> None:
    if not signing.has_ssh_keygen():
        found.unchecked_signatures = contents.signatures
        return
    good = {}
    for name in contents.signatures:
        fingerprint = signing.fingerprint_of(folder, folder / name)
        if fingerprint and signing.name_for(fingerprint) == name:
            good[name], found.signatures[fingerprint] = fingerprint, []
        else:
            found.alterations.append(tr("{} is not that key's signature of this pack.", name))
    for signer in signers:
        if not (theirs := signing.signed_by(signer, folder, [*good])):
            found.mismatches.append(tr("It has no valid signature of {}.", signer.name))
        for name in theirs:
            found.signatures[good[name]].append(signer.name)


@contextmanager
def _without_litter(folder: Path, contents: Contents) -> Iterator[Path]:
    """Litter has no checksum, so judging must not be able to read it."""
    if not contents.litter:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="seatrial-") as temporary:
        for name in contents.files:
            (copy := Path(temporary, name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copy)
        yield Path(temporary)


def _judge_again(folder: Path, found: _Verification) -> list[str]:
    """What shows that the verdict or the certificate does not follow from the evidence."""
    needed = (CONTRACT_FILE, AGENDA_FILE, VERDICT_FILE, REPORT_FILE)
    if lost := [name for name in needed if not (folder / name).is_file()]:
        return [tr("{} was removed.", name) for name in lost]
    try:
        agenda, stored = Agenda.read(folder), Acceptance.read(folder)
        found.made_by = agenda.seatrial
        if outside := [*_paths_outside(folder, agenda)]:
            return outside
        fresh = judge_pack(folder)
        if other := [*_other_terms(folder, agenda)]:
            return other
        found.acceptance = fresh
        as_written = json.loads((folder / VERDICT_FILE).read_bytes())
    except NewerFormat:
        raise
    except BadInput as error:
        return [tr("It cannot be judged again: {}", message_of(error))]
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        return [tr("It cannot be judged again: {}", shown(first_line(error)))]
    changes = [*_other_figures(stored, fresh)]
    if changes or agenda.seatrial != made_by():
        return changes
    # The words that go with equal figures are equal too. `messages` holds their translations.
    for place, _, _ in _differences(as_written, json.loads(fresh.model_dump_json())):
        return [tr("{} does not follow from the evidence, at {}.", VERDICT_FILE, shown(place))]
    page, found.is_page_rendered = (folder / REPORT_FILE).read_bytes(), True
    # The stored figures may differ from the fresh ones in their last digits.
    pages = (
        certificate_html(one, found.digest or "", language).encode(errors="replace")
        for one in (fresh, stored)
        for language in get_args(Language)
    )
    if page in pages:
        return []
    return [tr("{} is not the certificate of this verdict and evidence.", REPORT_FILE)]


def _other_terms(folder: Path, agenda: Agenda) -> Iterator[str]:
    """A standard workload is what this installation ships, whatever the agenda says of it."""
    contract = read_contract(folder / CONTRACT_FILE)
    trained = {x.workload for x in contract.clauses if x.metric.kind != "exam"}
    is_exam = {
        terms_key(x.workload, x.devices) for x in contract.clauses if x.metric.kind == "exam"
    }
    for key, terms in agenda.workloads.items():
        name, _, devices = key.rpartition("@")
        if name not in trained or (key in is_exam and not terms.work.shape):
            continue
        is_sound = terms.work.shape and terms.work.seq_len
        if is_sound and name in standard_workloads():
            spec = compose([f"workload={name}"])
            each, shipped = spec.workload.batch_per_device, possible_shapes(spec)[0]
            batch = each * int(devices) if each and devices.isdecimal() else spec.train.global_batch
            work = Workload(seq_len=spec.train.seq_len, sizes=sizes_of(shipped), shape=shipped)
            is_batch = terms.work.global_batch == batch or (each and terms.batch_per_device == each)
            is_sound = (
                terms.standard == name and is_batch and not any(work_differences(work, terms.work))
            )
        own = map(key_of_override, contract.workloads.get(name, ()))
        if not is_sound or (terms.allows_fp8 and "train.precision" not in own):
            yield tr("{} has other terms for the workload {} than the contract.", AGENDA_FILE, name)


def _paths_outside(folder: Path, agenda: Agenda) -> Iterator[str]:
    """No checksum covers what lies outside the pack, and no pack of ours names any."""
    runs = [job.name for job in agenda.jobs]
    runs += [name for one in agenda.clauses for name in (one.run, one.reference) if name]
    named = {AGENDA_FILE: runs}
    for file in sorted((folder / RUNS_FOLDER).rglob(RESULT_FILE)):
        with suppress(BadInput):  # judging says so
            named[str(file.relative_to(folder))] = [*Result.read(file.parent).files.values()]
    for name, paths in named.items():
        for path in dict.fromkeys(one for one in paths if not is_inside(one)):
            yield tr("{} names {}, which is outside its folder.", shown(name), shown(path))


def _other_figures(stored: Acceptance, fresh: Acceptance) -> Iterator[str]:
    theirs, ours = (
        json.loads(one.model_dump_json(include=_IN_EVERY_VERSION)) for one in (stored, fresh)
    )
    for tree in (theirs, ours):
        clauses = tree.pop("clauses")
        tree |= {"clauses": len(clauses)} | {f"clause {n}": x for n, x in enumerate(clauses, 1)}
    for place, said, judged in _differences(theirs, ours):
        if not isinstance(said or judged, dict):  # the number of clauses has said it
            both = (_brief(said), _brief(judged))
            yield tr("{} has {} = {}, and the evidence gives {}.", VERDICT_FILE, place, *both)


def _brief(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else shown(str(value))


def _differences(theirs: Any, ours: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Where two JSON trees differ, with both values."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in ours | theirs:
            below = f"{place}/{key}" if place else key
            if key in theirs and key in ours:
                yield from _differences(theirs[key], ours[key], below)
            else:
                yield below, theirs.get(key), ours.get(key)
    elif isinstance(theirs, float) and isinstance(ours, float):
        if not math.isclose(theirs, ours, rel_tol=_TOLERANCE, abs_tol=_NEAR_ZERO):
            yield place, theirs, ours
    elif theirs != ours:
        yield place, theirs, ours


def _as_json(found: _Verification) -> dict[str, Any]:
    """A pack that does not hold has no answer, lest a script read that alone."""
    acceptance = found.acceptance if found.holds else None
    return {
        "format": 1,
        "verified": found.holds,
        "verdict": acceptance and acceptance.verdict,
        **{name: value for name, value in vars(found).items() if name != "acceptance"},
        "verified_by": made_by(),
        "acceptance": acceptance and json.loads(acceptance.model_dump_json()),
    }


def _print(found: _Verification, pack: Path, was_to_sign: bool) -> None:
    if found.holds and found.acceptance:
        answer = tr(found.acceptance.verdict.upper())
        _line(tr("The pack is intact. Its answer, judged again, is {}.", answer), style="bold")
        print_acceptance(found.acceptance, pack)
        plain_console().print()
    elif found.alterations:
        _line(tr("ALTERED: do not rely on this pack or its certificate."), style="bold red")
    else:
        _line(tr("REFUSED: this is not the pack that was asked for."), style="bold red")
    problems = [*found.alterations, *found.mismatches]
    for problem in problems[:_MOST_PRINTED]:
        _line(problem, lead="- ")
    if more := len(problems[_MOST_PRINTED:]):
        _line(tr("There are {:,} more: --json lists them.", more), lead="- ")
    for note in _notes(found, was_to_sign):
        _line(note)


def _notes(found: _Verification, was_to_sign: bool) -> Iterator[str]:
    if found.ignored:
        names = ", ".join(map(shown, found.ignored[:3])) + ", …" * bool(found.ignored[3:])
        yield tr("A file manager's own files are no part of the pack: {}.", names)
    is_foreign = found.made_by is not None and found.made_by != made_by()
    if is_foreign:
        yield tr("It says that seatrial {} made it. This is {}.", found.made_by, made_by())
    if not found.holds:
        if is_foreign and found.alterations:
            yield tr("The rules may have changed between the two. Verify it with that version too.")
        if was_to_sign:
            yield tr("It was not signed.")
        return
    if is_foreign:
        yield tr(
            "So its outcomes and figures were judged again, but its certificate was checked only "
            "by checksum. A forger can claim any version: trust the summary above, not the page."
        )
    yield tr("Evidence digest, to compare with the signed paper:")
    yield found.digest or ""
    for fingerprint, signers in found.signatures.items():
        whose = ", ".join(signers) or tr("give --signer to check whose key it is")
        yield tr("Signed by {} ({}).", fingerprint, whose)
    if found.unchecked_signatures:
        yield tr("Its signatures were NOT checked, since ssh-keygen is not installed.")
    elif not found.signatures:
        yield tr("It is unsigned.")
    yield tr("This shows that the answer follows from the pack's raw figures.")
    if not any(found.signatures.values()):
        yield tr(
            "Without a signer whom you know, only the digest on paper would catch someone who "
            "rewrote the raw figures, the verdict and the checksums to agree."
        )
    yield tr("A signature shows who sealed a pack, not that its runs took place on those machines.")


def _line(text: str, lead: str = "", style: str = "") -> None:
    plain = "".join(one if one.isprintable() else " " for one in localized(text))
    print_wrapped(plain_console(), plain, lead, " " * len(lead), style=style)
