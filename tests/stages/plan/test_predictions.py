"""`plan.runs`: tables as their authors name the columns, and rows that do not fit."""

import csv

import pytest

from rig.cli import result_in
from rig.data import write_files
from rig.pages import untranslated
from seatrial.cli.commands import main
from seatrial.core.errors import BadInput
from seatrial.stages.plan.predictions import PREDICTED, Predictions, predict_table
from seatrial.stages.plan.runs import read_runs

ROW = "megatron,32,4096,32,8,14336,128256,8192,64,1,2,2,h100,16,1,1"
OURS = "stack,layers,hidden,heads,kv_heads,ffn,vocab,seq_len,global_batch,micro_batch,tp,cp,device,"


def runs_of(folder, text):
    return read_runs(write_files(folder, {"runs.csv": text}) / "runs.csv")


@pytest.mark.parametrize(
    "header",
    [
        "framework,--num-layers,--hidden-size,--num-attention-heads,--num-query-groups,"
        "--ffn-hidden-size,--vocab-size,--seq-length,--global-batch-size,--micro-batch-size,"
        "--tensor-model-parallel-size,--context-parallel-size,GPU,# GPUs,"
        "--use-distributed-optimizer,fp8",
        "trainer,num_hidden_layers,hidden_size,num_attention_heads,num_key_value_heads,"
        "intermediate_size,vocab_size,max_seq_length,GBS,per_device_train_batch_size,TP,CP,"
        "hardware,world_size,zero_stage,FP8",
        "框架,层数,隐藏层维度,注意力头数,KV头数,FFN维度,词表大小,序列长度,全局批大小,微批大小,"
        "张量并行,上下文并行,芯片,卡数,分布式优化器,fp8",
    ],
)
def test_the_usual_names_of_columns_give_the_same_run(tmp_path, header):
    (run,) = runs_of(tmp_path, f"{header}\n{ROW}\n")
    assert [run] == runs_of(tmp_path, f"{OURS}devices,zero,fp8\n{ROW}\n")
    assert (run.load.shape.params, run.load.precision) == (8_030_261_248, "fp8")  # Llama 3 8B
    assert (run.load.layout.dp, run.load.layout.cp, run.load.zero) == (4, 2, 1)


def test_a_shipped_models_name_gives_its_shape(tmp_path):
    table = "model,seq_len,global_batch,device,devices\n{},4096,8,h100,8\n"
    (run,) = runs_of(tmp_path, table.format("Qwen2.5-72B"))
    assert run.load.shape.params == pytest.approx(72.7e9, rel=1e-3)
    with pytest.raises(BadInput, match=r"line 2: It lacks layers.*qwen2_5_72b"):
        runs_of(tmp_path, table.format("qwen2_5_71b"))


def test_a_measurement_does_not_vouch_for_a_row_that_is_far_too_large(tmp_path):
    table = "model,seq_len,global_batch,device,devices,tgs\nqwen2_5_72b,4096,64,a100,8,400\n"
    file, notices = write_files(tmp_path, {"runs.csv": table}) / "runs.csv", []
    found = predict_table(file, 0.9, tmp_path, notices.append)
    (run,) = Predictions.model_validate_json(found.files[PREDICTED].read_bytes()).runs
    assert (run.fits, run.error is None) == ("maybe", False)
    assert "would not fit as they are described: 1." in notices[-1].text


def test_a_row_that_does_not_fit_gets_no_speed_and_unknown_columns_are_named(tmp_path, capsys):
    table = "model,stack,seq_len,global_batch,device,devices,tp,zero,tgs,备注\n"
    table += "llama3_1_8b,megatron,4096,64,h100,8,2,1,9000,试跑\n"
    table += "llama3_1_70b,megatron,4096,64,h100,8,8,1,,\n"  # 18 bytes a weight are 148 GiB each
    table += "llama3_1_8b,megatron,4096,64,h100,8,2,1,OOM,\n"
    file, out = write_files(tmp_path, {"runs.csv": table}) / "runs.csv", tmp_path / "out"
    assert main(["plan", f"plan.runs={file}", f"out={out}", f"home={tmp_path}"]) == 0
    shown, speed = capsys.readouterr().out, "predicted_tokens_per_s_per_device"
    assert shown.count("does not fit") == 2
    assert "备注" in shown
    with (out / result_in(out)["files"]["plan/predictions"]).open(encoding="utf-8-sig") as file:
        fitting, *others = csv.DictReader(file)
    assert float(fitting[f"{speed}_low"]) < float(fitting[speed]) < float(fitting[f"{speed}_high"])
    assert [(row["fits"], row[speed]) for row in others] == [("no", "")] * 2
    assert untranslated(out / "report.html") == []
