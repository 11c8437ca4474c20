import pytest
import yaml

from seatrial.cli.commands import main
from seatrial.compose import compose, requests_for
from seatrial.compose.site import with_site
from seatrial.core.errors import BadInput

SITE = """\
# 临港二号机房的设置，由运维维护
defaults:
  - config
  - override launcher: slurm
  - _self_
home: /共享/007, b
backend: {name: nvidia}
launcher:
  nodes: 32
  hosts: gpu[01-02]
  sbatch: [account=lab, "qos=high"]
  setup:
    - source /opt/it's/set_env.sh && export A=$B
model.hidden: 96
train:
  lr: 3e-3
  mix: {law: 3, 新闻: 1}
  micro_batch: ~
  steps: 5
"""


@pytest.fixture
def site(tmp_path):
    def overrides(*typed, text=SITE, encoding="utf-8"):
        (tmp_path / "hall.yaml").write_bytes(text.encode(encoding))
        return with_site(typed, str(tmp_path), "hall")

    return overrides


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_a_sites_file_is_laid_over_the_defaults(site, encoding):
    overrides = site(text=SITE.replace("\n", "\r\n"), encoding=encoding)
    (request,) = requests_for("train", overrides, multirun=True)
    spec, launcher = request.spec, request.spec.launcher
    assert (str(spec.home), spec.backend.name, spec.train.lr) == ("/共享/007, b", "nvidia", 3e-3)
    assert (launcher.name, launcher.nodes, launcher.hosts) == ("slurm", 32, ("gpu01", "gpu02"))
    assert launcher.sbatch == ("account=lab", "qos=high")
    assert launcher.setup == ("source /opt/it's/set_env.sh && export A=$B",)
    assert spec.train.mix == compose(["train.mix={law:3,新闻:1}"]).train.mix
    assert request.user_set("train.lr")


def test_what_is_typed_wins_and_a_tilde_gives_the_default(site):
    spec = compose(site("launcher=local", "model=llama_1b", "train.lr=0.5", "~launcher.nodes"))
    assert (spec.launcher.name, spec.launcher.nodes, spec.train.lr) == ("local", 1, 0.5)
    assert spec.model == compose(["model=llama_1b"]).model
    assert compose(site("~launcher")).launcher == compose([]).launcher
    assert compose(["~train.seq_len"]).train.seq_len == type(spec.train)().seq_len != 160
    assert compose(["~train.lr", "train.lr=0.25"]).train.lr == 0.25
    assert compose(["~preset"]).preset_name == ""


def test_a_site_may_add_options_to_a_group(tmp_path):
    (tmp_path / "launcher").mkdir()
    (tmp_path / "launcher/hall2.yaml").write_text("defaults: [slurm]\npartition: p2\n")
    launcher = compose(with_site(["launcher=hall2"], str(tmp_path), None)).launcher
    assert (launcher.name, launcher.partition) == ("slurm", "p2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "launcher:\n  node: 3\n",
            r"hall.yaml .*line 2: launcher.node is not a config key. Did you",
        ),
        ("seed: 1\nseed: 2\n", "line 2: give each key once"),
        ("train.steps: 1\ntrain: {steps: 2}\n", "line 2: give each key once"),
        ("seed:1", "line 1: write KEY: VALUE"),
        ("a: [", "cannot be read"),
        ("", "hall.yaml sets nothing"),
        ("launcher.setup: export A=${PATH}", r"launcher.setup: .*PATH.* variable as \$NAME"),
        ("defaults: [hall]", "includes itself"),
        ("defaults: [other]", "name other, which is not there"),
        ("launcher: &a {setup: *a}", "cannot be read"),
        ("seed: !!python/object/apply:os.getpid []", "seed=.* is not valid"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(site, text, message):
    with pytest.raises(BadInput, match=message):
        compose(site(text=text))


def test_cfg_shows_the_commands_config_and_runs_nothing(site, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    site(text=f"home: {tmp_path}/home\nseed: 3\n")
    words = ["drill", "train.lr=0.5", "--config-dir", str(tmp_path), "--cfg", "job", "-cn", "hall"]
    assert main([*words, "~train.seq_len"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["seed"], shown["train"]["lr"], shown["checkpoint"]["every"]) == (3, 0.5, 10)
    assert not (tmp_path / "home").exists()
    assert main(["config", f"--config-dir={tmp_path}", "--config-name=hal"]) == 2
    assert "Did you mean hall?" in capsys.readouterr().err
