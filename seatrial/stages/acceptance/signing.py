"""Signs a pack's checksum file with `ssh-keygen -Y`, and checks its signatures."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import message_of, tr
from seatrial.core.writing import draft_of
from seatrial.stages.acceptance.pack import CHECKSUM_FILE, SIGNATURES_FOLDER, shown

NAMESPACE = "seatrial-pack"
"""A signature made for git or for a file does not hold for a pack."""

# Long enough to touch a security key.
_WAIT_SECONDS = 60
_MOST_SIGNATURE_BYTES, _MOST_SIGNERS_BYTES = 2**16, 2**20
_FINGERPRINT = re.compile(r"SHA256:[A-Za-z0-9+/]{43}")
# ssh-keygen itself would overlook whatever follows the last line.
_ARMOUR = re.compile(
    rb"-----BEGIN SSH SIGNATURE-----\n([A-Za-z0-9+/=]+\n)+-----END SSH SIGNATURE-----\n"
)
_PUBLIC_KEY = re.compile(r"(?:^|\s)(?:ssh|ecdsa|sk)-[\w@.-]+\s+AAAA[A-Za-z0-9+/]{20,}=*(?=\s|$)")


@dataclass(frozen=True)
class Signer:
    """Someone who must have signed, with any one of these lines of an allowed_signers file."""

    name: str
    lines: tuple[str, ...]


def has_ssh_keygen() -> bool:
    return bool(shutil.which("ssh-keygen"))


def check_key(key: Path) -> None:
    """Signs a trial text as `sign` will: with nobody there to type a passphrase."""
    _signature(b"", key, may_ask=False)


def sign(folder: Path, key: Path, may_ask: bool = False) -> str:
    """Gives the key's fingerprint. With `may_ask`, a terminal is asked for its passphrase."""
    try:
        signature = _signature((folder / CHECKSUM_FILE).read_bytes(), key, may_ask)
        with tempfile.NamedTemporaryFile() as trial:
            Path(trial.name).write_bytes(signature)
            if not (fingerprint := fingerprint_of(folder, Path(trial.name))):
                raise BadInput("The signature of {} does not hold. Try another key.", key)
        file = folder / name_for(fingerprint)
        file.parent.mkdir(exist_ok=True)
        try:
            draft_of(file).write_bytes(signature)
            draft_of(file).replace(file)
        finally:
            draft_of(file).unlink(missing_ok=True)
    except (BadInput, OSError) as error:
        raise (BadInput if may_ask else RunFailed)(
            "The pack is whole, but was not signed. {} Then give: seatrial verify {} --sign {}",
            message_of(error) if isinstance(error, BadInput) else f"{error}.",
            folder,
            key,
        ) from None
    return fingerprint


def name_for(fingerprint: str) -> str:
    """A signature's file. A fingerprint has `:` and `/`, which a file's name cannot."""
    return f"{SIGNATURES_FOLDER}/{fingerprint.translate(str.maketrans(':+/', '--_'))}.sig"


def fingerprint_of(folder: Path, signature: Path) -> str | None:
    """That of the key which signed the pack's checksum file. None, if the signature is bad."""
    if signature.stat().st_size > _MOST_SIGNATURE_BYTES:
        return None
    if not _ARMOUR.fullmatch(signature.read_bytes()):
        return None
    done = _ssh_keygen("check-novalidate", "-n", NAMESPACE, "-s", signature, reads=folder)
    found = _FINGERPRINT.findall(done.stdout)
    return found[-1] if found and done.returncode == 0 else None


def read_signers(file: Path) -> list[Signer]:
    """Each key of a public key file, or each principal of an allowed_signers file."""
    _need_ssh_keygen()
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            lines = [line.strip() for line in opened.read(_MOST_SIGNERS_BYTES + 1).splitlines()]
    except OSError as error:
        raise BadInput("{} cannot be read: {}.", file, error.strerror) from None
    lines = [line for line in lines if line and not line.startswith("#")]
    if not (lines and all(map(_PUBLIC_KEY.search, lines))):
        raise BadInput(
            "{} is neither a public key nor an allowed_signers file. Give the key's .pub file.",
            file,
        )
    by_name: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        if _PUBLIC_KEY.match(line):
            by_name[f"{file}:{number}" if lines[1:] else str(file)] = [f"signer {line}"]
        else:
            by_name.setdefault(shown(line.split()[0]), []).append(line)
    return [Signer(name, tuple(own)) for name, own in by_name.items()]


def signed_by(signer: Signer, folder: Path, signatures: Sequence[str]) -> list[str]:
    """Those that are the signer's. ssh-keygen applies a line's dates, namespaces and authority."""
    with tempfile.NamedTemporaryFile() as allowed:
        Path(allowed.name).write_text("\n".join(signer.lines) + "\n", encoding="utf-8")

        def is_theirs(name: str) -> bool:
            both = ("-f", allowed.name, "-s", folder / name)
            return any(
                not _ssh_keygen(
                    "verify", *both, "-I", one, "-n", NAMESPACE, reads=folder
                ).returncode
                for one in _ssh_keygen("find-principals", *both).stdout.splitlines()
            )

        return list(filter(is_theirs, signatures))


def _signature(text: bytes, key: Path, may_ask: bool) -> bytes:
    _need_ssh_keygen()
    if not os.path.isfile(key):  # noqa: PTH113 (it does not raise in a closed folder)
        raise BadInput("The key {} was not found. Make one with: ssh-keygen -t ed25519.", key)
    with tempfile.TemporaryDirectory(prefix="seatrial-") as temporary:
        # A file, since with no terminal it would read a passphrase from its standard input.
        (file := Path(temporary) / CHECKSUM_FILE).write_bytes(text)
        options = ("-f", key.absolute(), "-n", NAMESPACE, file)
        done = _ssh_keygen("sign", *options, asks=may_ask and sys.stdin.isatty())
        if done.returncode == 0:
            return file.with_suffix(".sig").read_bytes()
    if "passphrase" in done.stderr:
        raise BadInput(
            "The key {} needs its passphrase. Load it with ssh-add, or sign the finished pack at "
            "a terminal.",
            key,
        )
    if "are too open" in done.stderr and not _is_public(key):
        raise BadInput("Others can read the key {}, so ssh-keygen refuses it. Use chmod 600.", key)
    raise BadInput(
        "ssh-keygen cannot sign with {} ({}). Give a private key, or a public one that ssh-agent "
        "holds.",
        key,
        tr("it is a public key") if _is_public(key) else _last_words(done),
    )


def _is_public(key: Path) -> bool:
    try:
        with key.open(errors="replace") as file:
            return bool(_PUBLIC_KEY.match(file.read(_MOST_SIGNATURE_BYTES)))
    except OSError:
        return False


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    return shown(done.stderr.strip().rpartition("\n")[2].strip())


def _need_ssh_keygen() -> None:
    if not has_ssh_keygen():
        raise BadInput("Signatures need ssh-keygen, of OpenSSH 8.2 or later. Install its client.")


def _ssh_keygen(
    *options: str | Path, reads: Path | None = None, asks: bool = False
) -> subprocess.CompletedProcess[str]:
    """`reads` is the pack whose checksum file it is given."""
    # It asks for a passphrase on /dev/tty, which a new session lacks, or else in a window.
    windows = ("DISPLAY", "WAYLAND_DISPLAY", "SSH_ASKPASS")
    quiet = {name: value for name, value in os.environ.items() if name not in windows}
    try:
        with (reads / CHECKSUM_FILE if reads else Path(os.devnull)).open("rb") as message:
            done = subprocess.run(
                ["ssh-keygen", "-Y", *options],
                stdin=None if asks else message,
                capture_output=True,
                text=True,
                errors="replace",
                env=None if asks else quiet | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=not asks,
                timeout=None if asks else _WAIT_SECONDS,
                check=False,
            )
    except subprocess.TimeoutExpired:
        raise BadInput(
            "ssh-keygen did not answer in {} s. Check ssh-agent, or touch the security key.",
            _WAIT_SECONDS,
        ) from None
    if "usage: ssh-keygen" in done.stderr:  # else an old one would call every signature bad
        raise BadInput("Signatures need ssh-keygen, of OpenSSH 8.2 or later. Install its client.")
    return done
