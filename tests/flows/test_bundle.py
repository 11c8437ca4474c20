"""The node form, on a bare Python with torch that stands for a vendor's image.

`.ci/run` makes one with torch 2.6. SEATRIAL_TEST_IMAGE names the Python of another.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

from rig.cli import TINY_TRAINING, result_in, seatrial
from rig.data import REPOSITORY, write_corpus
from rig.hosts import namespace
from seatrial import api
from seatrial.compose import compose
from seatrial.flows.verifying import verify
from seatrial.stages.data.stage import prepare_data
from seatrial.trial.inputs import exam_probes

pytestmark = pytest.mark.slow

IMAGE = Path(os.environ.get("SEATRIAL_TEST_IMAGE", REPOSITORY / ".venv/image/bin/python"))
REFERENCE = REPOSITORY / "results/reference"
BARE = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "OMP_NUM_THREADS": "1"}


def run(*command, cwd=None, **variables):
    return subprocess.run(
        [*map(str, command)], env=BARE | variables, cwd=cwd, capture_output=True, text=True
    )


def asked(python, expression):
    imports = "import importlib.metadata as m, sys, sysconfig"
    return run(python, "-c", f"{imports}; print({expression})").stdout.strip()


def state_of_image():
    """Every file of its packages, but for the bytecode that Python itself caches."""
    packages = Path(asked(IMAGE, "sysconfig.get_path('purelib')"))
    files = [one for one in packages.rglob("*") if one.is_file() and "__pycache__" not in one.parts]
    listing = sorted((str(one), one.stat().st_size, one.stat().st_mtime_ns) for one in files)
    records = sorted(one.read_bytes() for one in packages.glob("torch-*/RECORD"))
    assert len(listing) > 5000
    assert records
    return hashlib.sha256(repr((listing, records)).encode()).hexdigest()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if not IMAGE.exists():
        pytest.skip(f"there is no bare Python with torch at {IMAGE}: .ci/run makes one")
    return tmp_path_factory.mktemp("bundle")


@pytest.fixture(scope="module")
def bundle(root):
    python = asked(IMAGE, "sysconfig.get_python_version()")
    done = seatrial(
        *("bundle", "bundle.forms=[node,data]", f"bundle.python={python}", f"out={root}/stick"),
        *(f"data.path={write_corpus(root / 'corpus')}", "data.vocab=300", f"home={root}/home"),
    )
    assert done.returncode == 0, done.stderr
    (folder,) = root.glob("stick/node-*")
    return folder


def follow_dockerfile(context, prefix, **arguments):
    """Its COPY, RUN and ENV lines, with no engine. Returns the PATH that it leaves."""
    variables = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", (REPOSITORY / "Dockerfile").read_text(), re.M):
        name, _, default = rest.partition("=")
        if word == "ARG":
            variables[name] = str(arguments.get(name, default))
        elif word == "ENV":
            variables[name] = run("sh", "-c", f"printf %s {default}", **variables).stdout
        elif word != "FROM":
            line = {"COPY": f"cp -r {rest}", "RUN": rest}[word]
            done = run(*prefix, "sh", "-c", line, cwd=context, **variables)
            assert done.returncode == 0, done.stderr
    return variables["PATH"]


@pytest.fixture(scope="module")
def site(root, bundle):
    """Runs a command there, with no network and no variables. The image must stay as it was."""
    before, work = state_of_image(), root / "site"
    work.mkdir()
    with namespace() as name:
        inside = ("ip", "netns", "exec", name)
        places = {"BUNDLE": root / "copy", "PREFIX": root / "a site's 软件"}
        path = follow_dockerfile(bundle, inside, PYTHON=IMAGE, **places)
        shutil.rmtree(root / "copy")

        def command(*words, status=0, **variables):
            variables |= {"PATH": path, "SEATRIAL_TIMING_LOCK": str(root / "lock")}
            done = run(*inside, *words, cwd=work, **variables)
            assert done.returncode == status, done.stderr
            assert "Traceback" not in done.stderr
            return done.stdout + done.stderr

        command.work, command.python = work, places["PREFIX"] / "bin/python"
        yield command
    assert state_of_image() == before


def test_the_node_form_is_under_20_mb(bundle):
    assert sum(file.stat().st_size for file in bundle.iterdir()) < 20e6
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=bundle).returncode == 0


def test_it_takes_the_images_torch_and_numpy_and_lacks_the_large_packages(site):
    for name in ("torch", "numpy"):
        where = f"m.distribution('{name}').locate_file('')"
        assert asked(site.python, where) == asked(IMAGE, where) != ""
    names = asked(site.python, "*(one.name.lower() for one in m.distributions())").split()
    large = {"prefect", "mlflow", "scipy", "pyarrow", "matplotlib", "transformers", "dask", "babel"}
    assert {*names} & {*large, "ahocorasick_rs", "deepspeed"} == {"deepspeed"}


def test_the_doctor_measures_and_misses_no_package(site):
    printed = site("seatrial", "doctor", "doctor.seconds=0.01", "doctor.ranks=1", "out=doctor")
    assert result_in(site.work / "doctor")["metrics"]["doctor/peak_tflops/fp32"] > 0
    assert not re.search("is not installed. Install|seatrial needs", printed)


def test_it_trains_on_data_that_was_prepared_elsewhere(site, root):
    carried = shutil.move(root / "stick/data", site.work / "data")
    site("seatrial", "train", *TINY_TRAINING, "train.steps=20", f"data.path={carried}", "out=run")
    result = result_in(site.work / "run")
    spec = compose([f"data.path={root}/corpus", "data.vocab=300", f"home={root}/home"])
    at_home = prepare_data(spec.data, spec.store, root / "out")
    assert result["environment"]["data_hash"] == at_home.account.tokens_hash
    assert result["environment"]["torch"].startswith(asked(IMAGE, "m.version('torch')")[:4])
    assert result["metrics"]["train/val_loss"] < 5.5  # chance is ln 300, which is 5.7

    page = site.work / "run/report.html"
    assert "This page has no charts" in (text := page.read_text("utf-8"))
    assert "<svg" not in text
    api.redraw(site.work / "run")
    assert "This page has no charts" not in (text := page.read_text("utf-8"))
    assert "<svg" in text


def test_fp8_trains_on_the_bundles_torchao_or_says_that_it_suits_another_torch(site):
    is_old = Version(asked(IMAGE, "m.version('torch')")).release < (2, 9)
    words = ["data=random", *TINY_TRAINING, "train.steps=2", "train.precision=fp8", "out=fp8"]
    printed = site("seatrial", "train", *words, status=2 if is_old else 0)
    assert ("Install the torchao that was made for torch" in printed) == is_old
    assert "No module named 'torchao'" not in printed


def test_it_accepts_by_a_drill_and_the_full_form_verifies_its_pack(site):
    drill = ("data=random", "'drill.faults=[kill]'", "train.steps=20", "checkpoint.every=5")
    (site.work / "contract.yaml").write_text(
        f"workloads: {{small: [{', '.join([*TINY_TRAINING, *drill])}]}}\n"
        "clauses: [{workload: small, metric: stability/resume_success_rate, at_least: 100%}]\n"
    )
    site(site.python, "-m", "seatrial", "accept", "contract.yaml", "out=pack")
    metrics = result_in(site.work / "pack/runs/drill-small")["metrics"]
    assert (metrics["stability/restarts"], metrics["train/steps_done"]) == (1, 20)
    assert verify(str(site.work / "pack")) == 0


def test_it_brings_the_demos_data(site, root):
    site("seatrial", "data", "out=demo")
    spec = compose([f"home={root}/home"])
    at_home = prepare_data(spec.data, spec.store, root / "out", exam=exam_probes(spec))
    assert result_in(site.work / "demo")["environment"]["data_hash"] == at_home.account.tokens_hash


def test_both_forms_give_one_verdict(site, root):
    runs = (REFERENCE / "demo", REFERENCE / "ascend_sim")
    site("seatrial", "compare", *runs, "out=verdict")
    ours = json.loads((site.work / "verdict/verdict.json").read_bytes())
    theirs = api.compare(*runs, f"out={root}/verdict", f"home={root}/home")
    assert len(ours["checks"]) > 5
    assert ours["checks"] == json.loads(theirs.model_dump_json())["checks"]


def test_what_needs_the_full_form_says_so_in_either_language(site, root):
    corpus = f"data.path={root}/corpus"
    assert "完整安装" in site("seatrial", "train", corpus, status=2, LANG="zh_CN.UTF-8")
    assert "Use a full install" in site("seatrial", "posttrain", status=2)


def refusal(bundle, target, python=IMAGE, **variables):
    done = run(python, bundle / "install.py", target, **variables)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


@pytest.fixture
def copy(bundle, tmp_path):
    yield shutil.copytree(bundle, tmp_path / "bundle")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"platform": "riscv64"}, "is for riscv64, and this machine is"),
        ({"python": "3.99"}, "is for Python 3.99"),
        ({"glibc": "2.999"}, "glibc 2.999 or later"),
        ({"needs": {"torch": ">=99"}}, "needs torch>=99"),
        ({"needs": {"numpy": "<1"}}, "bundle.numpy="),
    ],
)
def test_the_installer_says_what_does_not_fit(copy, tmp_path, changes, expected):
    file = copy / "bundle.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    run("sh", "-c", "sha256sum *.* > SHA256SUMS", cwd=copy)
    assert expected in refusal(copy, tmp_path / "new")


def test_the_installer_names_what_the_image_lacks(copy, tmp_path):
    assert run(IMAGE.resolve(), "-m", "venv", "--without-pip", tmp_path / "bare").returncode == 0
    python = tmp_path / "bare/bin/python"
    assert "has no torch" in refusal(copy, tmp_path / "new", python)
    packages = Path(asked(IMAGE, "sysconfig.get_path('purelib')"))
    for one in (packages / "torch", *packages.glob("torch-*")):
        Path(asked(python, "sysconfig.get_path('purelib')"), one.name).symlink_to(one)
    assert "has no numpy" in refusal(copy, tmp_path / "new", python)


def test_the_installer_finds_a_flipped_bit(copy, tmp_path):
    content = bytearray((copy / "packages.zip").read_bytes())
    content[len(content) // 2] ^= 1
    (copy / "packages.zip").write_bytes(content)
    assert "packages.zip is missing or damaged" in refusal(copy, tmp_path / "new")
    assert "损坏" in refusal(copy, tmp_path / "new", SEATRIAL_LANGUAGE="zh")


def test_the_installer_leaves_a_folder_in_use_alone(bundle, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "not an empty folder" in refusal(bundle, tmp_path)
    assert [one.name for one in tmp_path.iterdir()] == ["notes"]
