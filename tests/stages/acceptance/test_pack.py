"""A pack's checksums, signatures and archive, and `verify`."""

import json
import os
import random
import shutil
import stat
import subprocess
import sys
import warnings
import zipfile

import pytest
from rich.cells import cell_len

from rig.packs import failing_pack, files_in, finish, new_key
from seatrial.core.errors import BadInput, RunFailed
from seatrial.flows import verifying
from seatrial.flows.verifying import made_by, verify
from seatrial.stages.acceptance import pack as packing
from seatrial.stages.acceptance.pack import evidence_digest, is_pack, seal, write_archive
from seatrial.stages.acceptance.signing import check_key, sign

STEPS = "runs/job/train/steps.csv"
EDITS = ("flip", "cut", "append", "remove", "rename", "link", "add", "swap")


@pytest.fixture(scope="module", autouse=True)
def _one_version():
    """A commit or an edit while the tests run would make this another version."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verifying, "git_commit", lambda: "c0ffee" * 6)
        patch.delenv("SSH_AUTH_SOCK", raising=False)
        yield


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    return failing_pack(tmp_path_factory.mktemp("sealed") / "pack")


@pytest.fixture
def pack(sealed, tmp_path):
    return shutil.copytree(sealed, tmp_path / "验收")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return [new_key(folder / name) for name in ("vendor", "buyer")]


@pytest.fixture
def verified(capsys):
    def run(pack, **options):
        status = verify(str(pack), as_json=True, **options)
        found = json.loads(capsys.readouterr().out)
        assert status == (0 if found["verified"] else 1)
        assert found["verified"] or found["verdict"] is None
        return found

    return run


def replace_in(file, old, new):
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new), "utf-8")


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, check=True)
    return done.stdout.decode()


def test_sha256sum_agrees_with_the_checksums_and_the_digest(pack):
    assert is_pack(pack)
    checked = shell("LC_ALL=C sha256sum --strict -c SHA256SUMS", pack).splitlines()
    assert {*checked} == {f"{name}: OK" for name in files_in(pack) if name != "SHA256SUMS"}
    digest = shell("grep -v '  report.html$' SHA256SUMS | sha256sum", pack).split()[0]
    assert evidence_digest(pack) == digest


@pytest.mark.parametrize(("language", "answer"), [("en", "FAIL"), ("zh", "不通过")])
def test_an_intact_pack_that_fails_says_so_first(pack, keys, capsys, monkeypatch, language, answer):
    sign(finish(pack, language), keys[0])
    before = files_in(pack)
    monkeypatch.setenv("SEATRIAL_LANGUAGE", language)
    assert verify(str(pack)) == 0
    printed = capsys.readouterr().out.splitlines()
    assert answer in printed[0]
    assert evidence_digest(pack) in printed
    assert all(cell_len(line) <= 100 for line in printed if str(pack) not in line)
    assert files_in(pack) == before


def edit_once(pack, draw):
    """Gives the name that must be reported."""
    name = draw.choice(sorted(files_in(pack)))
    file, kind = pack / name, draw.choice(EDITS)
    data = bytearray(file.read_bytes())
    if kind == "flip":
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        file.write_bytes(data)
    elif kind in ("cut", "append"):
        file.write_bytes(data[: draw.randrange(len(data))] if kind == "cut" else data + b"\n")
    elif kind == "remove":
        file.unlink()
    elif kind == "rename":
        file.rename(file.with_name(f"x{file.name}"))
    elif kind == "link":
        file.symlink_to(file.rename(pack.with_name(f"{pack.name}-moved")))
    elif kind == "add":
        name = draw.choice([".hidden", "runs/job/notes", "signatures/x.sig", "signatures/x"])
        (pack / name).touch()
    else:
        lines = (pack / (name := "SHA256SUMS")).read_bytes().splitlines(keepends=True)
        first, second = draw.sample(range(len(lines)), 2)
        lines[first], lines[second] = lines[second], lines[first]
        (pack / name).write_bytes(b"".join(lines))
    return name, kind


def test_any_single_edit_is_caught_and_named(pack, keys, tmp_path, verified):
    sign(pack, keys[0])
    for seed in range(64):
        name, kind = edit_once(
            copy := shutil.copytree(pack, tmp_path / str(seed)), random.Random(seed)
        )
        if name.startswith("signatures/") and kind == "remove":  # only a signer can be missed
            assert verified(copy, signers=[f"{keys[0]}.pub"])["mismatches"]
        else:
            named = " ".join(verified(copy)["alterations"])
            assert name.rpartition("/")[2] in named, (seed, name, kind)


def test_an_added_folder_or_pipe_is_caught(pack, verified):
    (pack / "runs/other").mkdir()
    os.mkfifo(pack / "\x1b[2J")
    assert verified(pack)["alterations"] == [
        r"'\x1b[2J' is a link, or is not a plain file.",
        "runs/other was added: SHA256SUMS does not list it.",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "reported"),
    [
        ("verdict.json", '"fail"', '"pass"', "verdict = pass, and the evidence gives fail"),
        ("verdict.json", '"remarks": [', '"remarks": ["Fine."], "x": [', "at remarks"),
        ("report.html", "FAIL", "PASS", "report.html is not the certificate"),
        ("contract.yaml", "9000", "7000", "clause 2/outcome = fail, and the evidence gives pass"),
        ("contract.yaml", "clauses", "clause", "cannot be judged again"),
        ("runs/job/result.json", '_per_device": 8', '_per_device": 9', "gives inconclusive"),
        ("runs/job/result.json", '"train/steps.csv"', '"../../../x.csv"', "outside its folder"),
        ("agenda.json", '"job"', '"../../job"', "outside its folder"),
    ],
)
def test_an_edit_with_new_checksums_is_caught(pack, verified, name, old, new, reported):
    replace_in(pack / name, old, new)
    seal(pack)
    assert reported in " ".join(verified(pack)["alterations"])


def test_litter_is_passed_over_and_cannot_serve_as_evidence(pack, verified):
    litter = [".DS_Store", "__MACOSX", "runs/job/._result.json", "runs/job/train/Thumbs.db"]
    (pack / "__MACOSX").mkdir()
    for name in {*litter} - {"__MACOSX"}:
        shutil.copy(pack / STEPS, pack / name)
    found = verified(pack)
    assert (found["verdict"], found["ignored"]) == ("fail", litter)
    (pack / STEPS).rename(pack / "runs/job/train/._steps.csv")
    replace_in(pack / "runs/job/result.json", "train/steps.csv", "train/._steps.csv")
    assert not verified(finish(pack))["verified"]


def test_another_versions_pack_is_held_to_its_figures_but_not_its_words(pack, verified, capsys):
    replace_in(pack / "agenda.json", made_by(), "0.0.1")
    verdict = json.loads((finish(pack) / "verdict.json").read_bytes())
    (pack / "report.html").write_text("PASS")

    def restate(factor):
        verdict["clauses"][1]["label"] = "speed"
        verdict["clauses"][1]["value"] *= factor
        (pack / "verdict.json").write_text(json.dumps(verdict))
        seal(pack)

    restate(1 + 1e-9)
    assert verify(str(pack)) == 0
    assert "trust the summary above, not the page" in " ".join(capsys.readouterr().out.split())
    restate(1.001)
    assert "clause 2/value" in verified(pack)["alterations"][0]


def test_what_is_no_finished_pack_is_bad_input(pack, tmp_path, verified):
    (pack / "SHA256SUMS").unlink()
    assert verified(pack)["alterations"] == ["SHA256SUMS was removed."]
    (pack / "verdict.json").unlink()
    (tmp_path / "verdict.json").write_text('{"verdict": "pass"}')
    cases = {pack: "is unfinished", tmp_path: "is not a pack", tmp_path / "x": "was not found"}
    for given, words in (cases | {pack / "agenda.json": "cannot be unpacked"}).items():
        with pytest.raises(BadInput, match=words):
            verify(str(given))


def test_the_contract_must_be_that_very_file(pack, tmp_path, verified):
    ours = shutil.copy(pack / "contract.yaml", tmp_path / "ours.yaml")
    assert verified(pack, contract=str(ours))["verified"]
    replace_in(ours, "8000", "8001")
    assert verified(pack, contract=str(ours))["mismatches"]


def test_both_parties_sign_and_ssh_keygen_agrees(pack, keys, tmp_path, verified):
    public = [f"{key}.pub" for key in keys]
    sign(pack, keys[0])
    assert verified(pack, signers=public)["mismatches"] == [
        f"It has no valid signature of {public[1]}."
    ]
    verified(pack, sign=str(keys[1]))
    prints = [shell(f"ssh-keygen -lf {one}", pack).split()[1] for one in public]
    assert verified(pack, signers=public)["signatures"] == {
        prints[0]: public[:1],
        prints[1]: public[1:],
    }
    allowed = tmp_path / "allowed"
    lines = (f"{key.name}@example.org {key.with_suffix('.pub').read_text()}" for key in keys)
    allowed.write_text("# Both.\n" + "".join(lines))
    assert verified(pack, signers=[str(allowed)])["verified"]
    check = f"ssh-keygen -Y verify -f {allowed} -I buyer@example.org -n seatrial-pack -s $s"
    assert prints[1] in shell(f"for s in signatures/*; do {check} < SHA256SUMS; done; :", pack)
    replace_in(allowed, "buyer@example.org ", 'buyer@example.org namespaces="git" ')
    assert verified(pack, signers=[str(allowed)])["mismatches"]


def test_a_consistent_forgery_is_caught_only_by_a_signature_or_the_digest(pack, keys, verified):
    sign(pack, keys[0])
    digest, (signature,) = evidence_digest(pack), (pack / "signatures").iterdir()
    signed = signature.read_bytes()
    replace_in(pack / "contract.yaml", "9000", "7000")
    found = verified(finish(pack))
    assert (found["verdict"], found["signatures"]) == ("pass", {})
    assert found["digest"] != digest
    assert not verified(pack, signers=[f"{keys[0]}.pub"])["verified"]
    signature.write_bytes(signed)
    before = files_in(pack)
    assert signature.name in verified(pack, sign=str(keys[1]))["alterations"][0]
    assert files_in(pack) == before


def test_a_key_that_cannot_sign_is_refused_and_loses_nothing(pack, keys, tmp_path, verified):
    check_key(keys[0])
    locked, loose = new_key(tmp_path / "locked", "a passphrase"), new_key(tmp_path / "loose")
    loose.chmod(0o644)
    for key, words in {
        locked: "needs its passphrase",
        loose: "chmod 600",
        tmp_path / "absent": "was not found",
        pack / "agenda.json": "cannot sign with|chmod 600",
        shutil.copy(f"{keys[0]}.pub", tmp_path / "alone.pub"): "it is a public key",
    }.items():
        with pytest.raises(BadInput, match=words):
            check_key(key)
    with pytest.raises(RunFailed, match=r"The pack is whole.*--sign"):
        sign(pack, locked)
    assert verified(pack)["verified"]
    with pytest.raises(BadInput, match="neither a public key"):
        verify(str(pack), signers=[str(keys[0])])


def test_a_public_key_signs_through_ssh_agent(pack, keys, tmp_path, monkeypatch, verified):
    public = shutil.copy(f"{keys[0]}.pub", tmp_path / "alone.pub")
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            shell(f"ssh-add {keys[0]}", tmp_path)
            sign(pack, public)
        finally:
            agent.terminate()
    assert verified(pack, signers=[str(public)])["verified"]


def test_without_ssh_keygen_no_signature_counts(pack, keys, monkeypatch, verified):
    sign(pack, keys[0])
    monkeypatch.setenv("PATH", "")
    found = verified(pack)
    assert found["unchecked_signatures"]
    assert not found["signatures"]
    with pytest.raises(BadInput, match="need ssh-keygen"):
        verify(str(pack), signers=[f"{keys[0]}.pub"])


def test_an_archive_verifies_and_overwrites_only_itself(pack, keys, tmp_path, verified):
    (theirs := tmp_path / "验收.zip").write_text("theirs")
    assert write_archive(pack) == tmp_path / "验收-2.zip"
    sign(pack, keys[0])
    archive = write_archive(pack)
    assert archive == tmp_path / "验收-2.zip"
    assert theirs.read_text() == "theirs"
    assert verified(archive) == verified(pack)
    assert verified(shutil.make_archive(tmp_path / "flat", "zip", pack)) == verified(pack)
    with pytest.raises(BadInput, match="An archive cannot be signed"):
        verify(str(archive), sign=str(keys[1]))
    assert write_archive(finish(pack, "zh")) == tmp_path / "验收-3.zip"


@pytest.mark.parametrize(
    ("name", "mode", "words"),
    [
        ("../x", 0, "outside its folder"),
        ("/x", 0, "outside its folder"),
        ("验收\\..\\x", 0, "outside its folder"),
        ("验收/x", stat.S_IFLNK, "is a link"),
        ("验收/verdict.json", 0, "twice"),
        ("验收/Verdict.json", 0, "twice"),
        ("验收/verdict.json/x", 0, "cannot be unpacked"),
        ("report.html", 0, "beside the pack's folder"),
    ],
)
def test_an_unsafe_archive_is_refused(pack, name, mode, words):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    with zipfile.ZipFile(file := write_archive(pack), "a") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the repeated name
        archive.writestr(entry, "x")
    with pytest.raises(BadInput, match=words):
        verify(str(file))


@pytest.mark.parametrize("limit", ["MOST_UNPACKED_GIB", "MOST_FILES"])
def test_an_archive_past_a_limit_is_refused(pack, monkeypatch, limit):
    monkeypatch.setattr(packing, limit, 0)
    with pytest.raises(BadInput, match="unpacks to over"):
        verify(str(write_archive(pack)))


def test_it_verifies_without_torch_or_the_services(pack):
    code = (
        "import sys; sys.modules.update(torch=None, deepspeed=None, prefect=None, mlflow=None)\n"
        "from seatrial.flows import verifying\n"
        f"verifying.made_by = lambda: {made_by()!r}\n"
        "sys.exit(verifying.verify(sys.argv[1], as_json=True))"
    )
    done = subprocess.run([sys.executable, "-c", code, pack], capture_output=True, text=True)
    assert done.returncode == 0, done
    assert json.loads(done.stdout)["is_page_rendered"]
