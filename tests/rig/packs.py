"""Packs that need no training, and ssh keys to sign them with."""

import subprocess

from rig.trainer_logs import header, imported, lines
from seatrial.flows.verifying import made_by
from seatrial.report.certificate import certificate_html
from seatrial.stages.acceptance.evidence import copy_evidence
from seatrial.stages.acceptance.pack import evidence_digest, seal
from seatrial.stages.acceptance.record import Agenda, Sources
from seatrial.stages.acceptance.stage import judge_pack

# The log has 16 sequences of 8,192 tokens in 2 s on 8 devices: 8,192 tokens a second on each.
CONTRACT = """\
cluster: 临港 hall 2
devices: 8
clauses:
  - {metric: train/sustained_tokens_per_s_per_device, at_least: 8000, from: job.log}
  - {metric: train/sustained_tokens_per_s_per_device, at_least: 9000, from: job.log}
"""


def failing_pack(folder):
    """Its first clause passes and its second fails."""
    run = imported(folder.with_name("import"), header() + lines())
    copy_evidence(run.folder, folder / "runs/job")
    (folder / "contract.yaml").write_text(CONTRACT, "utf-8")
    began, clauses = "2025-03-01T00:00:00+00:00", [Sources(run="job")] * 2
    agenda = Agenda(id="a", seatrial=made_by(), began=began, devices=8, jobs=[], clauses=clauses)
    (folder / "agenda.json").write_text(agenda.model_dump_json(indent=1))
    return finish(folder)


def finish(folder, language="en"):
    acceptance = judge_pack(folder)
    (folder / "verdict.json").write_text(acceptance.model_dump_json(indent=1) + "\n", "utf-8")
    page = certificate_html(acceptance, evidence_digest(folder), language)
    (folder / "report.html").write_text(page, "utf-8")
    seal(folder)
    return folder


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def new_key(file, passphrase=""):
    options = ["-q", "-t", "ed25519", "-a", "1", "-N", passphrase, "-C", file.name, "-f", file]
    subprocess.run(["ssh-keygen", *options], check=True)
    return file
