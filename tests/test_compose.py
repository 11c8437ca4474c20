import shlex
from pathlib import Path

import pytest

from rig.data import REPOSITORY
from seatrial.compose import compose, requests_for
from seatrial.compose.site import with_site
from seatrial.core.errors import BadInput


@pytest.mark.parametrize(
    "path", ["语料/法律", "my corpus (1)", "007", "a,b", "it's", "x=y", "[v2]", "C:\\语料", "true"]
)
def test_a_path_is_taken_as_typed(path):
    assert compose([f"data.path={path}"]).data.path == Path.cwd() / path


def test_a_path_selects_its_group_over_the_presets():
    spec = compose(["data.path=a", "eval.path=b"])
    assert (spec.data.source, spec.eval.name, spec.eval.shots) == ("folder", "ceval", 5)
    assert (compose([]).data.source, compose([]).eval.name) == ("demo", "demo")


@pytest.mark.parametrize(
    ("typed", "subjects"), [("law", ("law",)), ("[法学,logic]", ("法学", "logic"))]
)
def test_a_list_takes_one_word_or_chinese_words(typed, subjects):
    assert compose([f"eval.subjects={typed}"]).eval.subjects == subjects


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    sorted(
        file
        for file in REPOSITORY.glob("conf/*/*.yaml")
        if file.parent.name not in ("ablation", "columns")
    ),
    ids=lambda f: f.stem,
)
def test_every_config_file_changes_only_its_own_group(file):
    group, plain = file.parent.name, compose([]).settings
    changed = {k for k, v in compose([f"{group}={file.stem}"]).settings.items() if plain[k] != v}
    assert (
        group in ("preset", "workload")
        or "data.image_size" in changed
        or changed == {"plan.choose"}
        or all(key.startswith(f"{group}.") for key in changed)
    )


def test_home_comes_from_the_override_before_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "环境"))
    assert compose([]).home == tmp_path / "环境"
    assert compose([f"home={tmp_path}"]).home == tmp_path


def test_a_multirun_gives_every_combination_a_folder_of_its_own(tmp_path):
    overrides = ["train.lr=1e-3,3e-3", "seed=range(2)", "scaling.widths=[8,16]", f"out={tmp_path}"]
    requests = requests_for("run", overrides, multirun=True)
    assert [(r.spec.train.lr, r.spec.seed, r.out.name) for r in requests] == [
        (1e-3, 0, "0"), (1e-3, 1, "1"), (3e-3, 0, "2"), (3e-3, 1, "3"),
    ]  # fmt: skip
    assert requests[1].varied == ("train.lr=0.001", "seed=1")


@pytest.mark.parametrize(
    ("command", "overrides", "stages"),
    [
        ("run", [], "doctor data scaling pilot plan train eval"),
        ("run", ["scaling.enabled=false", "eval.enabled=false"], "doctor data pilot plan train"),
        ("run", ["train.enabled=false"], "data scaling pilot"),
        ("scaling", ["scaling.enabled=false"], "data scaling"),
        ("run", ["data.path=mine"], "doctor data scaling pilot plan train"),
        ("train", [], "data train"),
        ("eval", [], "eval"),
    ],
)
def test_a_command_runs_only_the_stages_that_it_needs(command, overrides, stages):
    assert requests_for(command, overrides)[0].stages == tuple(stages.split())


def test_the_command_to_carry_on_covers_the_whole_multirun():
    requests = requests_for("run", ["seed=1,2", "data.path=my 语料"], multirun=True)
    _, command, dash_m, *overrides = shlex.split(requests[0].resume_command)
    again = requests_for(command, overrides, multirun=dash_m == "-m")
    assert [request.spec for request in again] == [request.spec for request in requests]


@pytest.mark.parametrize("typed", ["nan", "[nan]"])
def test_nan_is_a_faults_name(typed):
    assert compose([f"drill.faults={typed}"]).drill.faults == ("nan",)


@pytest.mark.parametrize(
    "pieces",
    [
        "{key}=a:3 {key}=b:1",
        "{key}.a=3 +{key}.b=1",
        "{key}={{a:3}} {key}.b=1",
        "{key}={{}} {key}.a=3 {key}.b=1",
    ],
)
@pytest.mark.parametrize("key", ["train.mix", "data.text_key"])
def test_a_mapping_in_pieces_is_the_whole_one(key, pieces):
    assert compose(pieces.format(key=key).split()) == compose([f"{key}={{a:3,b:1}}"])


def test_no_override_outlives_its_spec():
    plain = compose([])
    assert compose(["train.optimizer.warmup=0.5", "train={lr:0.25}"]).train.lr == 0.25
    assert compose([]) == plain


def test_a_typed_rope_scaling_replaces_the_models_and_is_one_setting(tmp_path):
    spec = compose(["model=llama3_1_8b", "model.rope_scaling={factor:4,original_context:8192}"])
    assert (spec.model.rope_scaling.ramp, spec.model.rope_scaling.factor) == (None, 4)
    assert spec.settings.keys() == compose([]).settings.keys()
    stored = compose(["model=llama3_1_8b"])
    (tmp_path / "config.yaml").write_text(stored.to_yaml())
    assert compose(with_site([], str(tmp_path), "config")).model == stored.model


def test_a_workload_can_be_taken_back_and_is_never_half_applied():
    for undone in ("~workload", "workload=null"):
        assert compose(["workload=images", undone]) == compose([])
    assert compose(["workload=long_context_tiny", "model=llama3_1_8b"]).model.heads == 32
    with pytest.raises(BadInput, match="needs a model that reads pictures"):
        compose(["workload=images", "model=qwen3_30b_a3b"])


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("plan.tokens", "300B", 3e11),
        ("plan.tokens", "1.4t", 1.4e12),
        ("plan.tokens", "3000亿", 3e11),
        ("train.steps", "1.1k", 1100),
        ("checkpoint.every", "2K", 2000),
        ("scaling.tokens", "[75k,1.5e5,0.3M]", [75_000, 150_000, 300_000]),
        ("experiment", "300B", "300B"),
    ],
)
def test_a_count_may_have_a_suffix(key, typed, meant):
    assert compose([f"{key}={typed}"]).settings[key] == meant


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("train.seq_len=8k", "could mean several things"),
        ("faults.hang_seconds=5m", "could mean several things"),
        ("parallel.bucket_mib=1G", "could mean several things"),
        ("train.steps=1.2345k", "is not valid"),
        ("plan.tokens=300X", "plan.tokens=300X is not valid"),
    ],
)
def test_a_suffix_is_refused_where_it_could_be_misread(typed, why):
    with pytest.raises(BadInput, match=why):
        compose([typed])
