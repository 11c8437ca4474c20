import re
import subprocess
import sys

from rig.data import REPOSITORY
from seatrial.compose import requests_for

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]


def test_the_config_reference_is_current():
    command = [sys.executable, REPOSITORY / "scripts" / "config_reference.py"]
    generated = subprocess.check_output(command, text=True)
    assert generated == (REPOSITORY / "docs" / "config.md").read_text("utf-8"), "run `make docs`"
    assert "| None |" not in generated, "a key has no description"


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_docs_commands_use_real_keys_and_values():
    names = "run|plan|drill|doctor|data|scaling|pilot|train|posttrain|speedup|eval"
    pattern = rf"^seatrial ({names})\b([^#\n]*)"
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    commands = re.findall(pattern, text, re.MULTILINE)
    assert commands
    for command, rest in commands:
        overrides = [word.strip("'") for word in rest.split() if word != "-m"]
        assert requests_for(command, overrides, multirun="-m" in rest.split())
