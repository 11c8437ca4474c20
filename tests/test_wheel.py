import shutil
import subprocess
import sys
import zipfile

import pytest

from rig.data import REPOSITORY


@pytest.mark.slow
def test_the_wheel_holds_one_package_with_every_source_file(tmp_path):
    source = tmp_path / "source"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "results", "build", "dist")
    shutil.copytree(REPOSITORY, source, symlinks=True, ignore=junk)
    expected = {
        str(file.relative_to(source)) for file in (source / "seatrial").rglob("*") if file.is_file()
    } | {
        f"seatrial/{file.relative_to(source)}"
        for top in ("flows", "conf", "backends")
        for file in (source / top).rglob("*")
        if file.is_file()
    }
    command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(command, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("*.whl")
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == expected
