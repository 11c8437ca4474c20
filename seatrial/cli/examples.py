"""Each command's examples and main keys, for its help. It imports nothing, so help stays quick."""

import textwrap

_WHERE = {
    "backend": "nvidia, ascend, rocm, cpu or auto",
    "launcher": "local, torchrun, slurm, kubernetes or external",
}
_OUT = {"out": "the run's folder; the same command carries on in it"}
_CORPUS = {"data.path": "a folder, a file or a zip of documents"}
_MODEL = {"model": "a shipped shape, such as llama3_1_8b, or a config.json"}
_OF_A_LOG = {"log.devices": "the number of devices, where a log lacks it"}

EXAMPLES: dict[str, tuple[list[str], dict[str, str]]] = {
    "accept": (
        [
            "accept contracts/this-machine.yaml",
            "accept contracts/h100-512.yaml --dry-run",
            "accept CONTRACT --config-dir site --config-name hall2 accept.sign=KEY",
        ],
        {
            **_WHERE,
            "launcher.exclude": "hosts to leave out, or a screen's exclude.txt",
            "accept.sign": "an ssh key that signs the pack",
            "accept.archive": "also write the pack as one zip file",
            "out": "the pack's folder; the same command carries on in it",
        },
    ),
    "verify": (["verify PACK", "verify PACK.zip --signer vendor.pub --contract CONTRACT"], {}),
    "run": (
        ["run", "run preset=small data.path=CORPUS eval.path=CEVAL"],
        {
            "preset": "demo, small or bench",
            **_CORPUS,
            "eval.path": "the exam's folder",
            "compare.baseline": "a run to repeat, and to be judged against",
            **_WHERE,
            **_OUT,
        },
    ),
    "screen": (
        ["screen screen=hour backend=nvidia launcher=slurm launcher.nodes=64 launcher.gres=gpu:8"],
        {
            "screen": "quick, short, hour or night",
            "screen.topology": "slurm, or a file that gives each host's rack",
            "screen.previous": "an earlier screen, to show what has changed",
            **_WHERE,
        },
    ),
    "doctor": (
        ["doctor backend=nvidia launcher=slurm launcher.nodes=4 launcher.ranks_per_node=8"],
        {**_WHERE, "doctor.seconds": "how long each measurement takes"},
    ),
    "data": (
        ["data data.path=CORPUS data.vocab=8192"],
        {
            **_CORPUS,
            "data.text_key": "the field that holds a record's text",
            "data.vocab": "the size of the tokenizer that is trained",
            "data.tokenizer": "a tokenizer to use instead",
            "data.strict": "refuse a file that cannot be read",
        },
    ),
    "scaling": (
        ["scaling data.path=CORPUS", "scaling scaling.table=runs.csv train.budget_flops=1e23"],
        {
            "scaling.table": "your own runs, with parameters, tokens and loss",
            "scaling.widths": "the ladder's models",
            "scaling.tokens": "how long each trains, such as [1M,2M,4M]",
            "train.budget_flops": "the compute of the run to forecast",
        },
    ),
    "pilot": (
        ["pilot data.path=CORPUS pilot.tokens=2M"],
        {
            **_CORPUS,
            "pilot.tokens": "how long each pilot trains",
            "pilot.lr_factors": "the rates to try, as multiples",
            "pilot.ablations": "the changes to the recipe to try",
        },
    ),
    "plan": (
        [
            "plan model=telechat2_115b device=h100 plan.devices=1024 plan.tokens=300B",
            "plan -m model=qwen2_5_72b device=a100,ascend_910b2 plan.devices=256",
        ],
        {
            **_MODEL,
            "device": "a shipped profile, such as h100, or the doctor's device.yaml",
            "plan.devices": "how many there are",
            "plan.trainer": "seatrial, megatron, mindspeed or fsdp",
            "plan.tokens": "the run's length, for its days and cost",
            "calibration.measure": "first time the model on the devices at hand",
            "projection.failures": "a record of faults, for goodput and spare nodes",
            "plan.price_per_device_hour": "in any currency",
        },
    ),
    "train": (
        [
            "train workload=dense_8b_tiny compare.baseline=standard",
            "train model=llama_tiny parallel.dp=2 out=my-run",
        ],
        {
            "workload": "dense_8b, dense_70b, moe_30b, long_context or images, or its _tiny twin",
            **_MODEL,
            "train.steps": "how many it takes",
            "parallel.dp": "data ranks; also tp, pp, sp, cp, ep and zero",
            **_WHERE,
            **_OUT,
        },
    ),
    "posttrain": (
        ["posttrain", "posttrain posttrain.model=MODEL posttrain.sft=chats.jsonl"],
        {
            "posttrain.model": "a Hugging Face folder or name",
            "posttrain.sft": "the conversations to tune on",
            "posttrain.preferences": "the pairs for the reward model and DPO",
        },
    ),
    "drill": (
        ["drill parallel.dp=2 'drill.faults=[kill,hang]'"],
        {
            "drill.faults": "the kinds to inject",
            "drill.count": "how many to inject",
            "checkpoint.every": "steps between saves",
            **_WHERE,
        },
    ),
    "speedup": (
        ["speedup model=llama_tiny 'speedup.dp=[1,2]'"],
        {"speedup.dp": "the numbers of data ranks to time", **_MODEL, **_WHERE},
    ),
    "eval": (
        ["eval eval.model=MODEL eval.path=CEVAL eval.shots=5"],
        {
            "eval": "ceval, cmmlu, mmlu or task",
            "eval.model": "a Hugging Face folder or name",
            "eval.path": "the exam's folder",
            "eval.shots": "examples in each prompt",
        },
    ),
    "report": (["report my-run report.language=zh"], {"report.language": "en or zh"}),
    "compare": (
        ["compare baseline new", "compare megatron.log mindspeed.log log.devices=64"],
        {
            "compare.threshold": "the least share of the baseline's speed that passes",
            "compare.judge": "what is timed and judged, such as [throughput,mfu]",
            **_OF_A_LOG,
            "out": "the verdict's folder",
        },
    ),
    "rank": (
        ["rank hall1 hall2 hall3 compare.rank_by=train/mfu"],
        {"compare.rank_by": "the metric that orders them"},
    ),
    "import": (
        [
            "import megatron.log device=a100 out=last-year",
            "import --follow slurm-4711.out",
            "import out=job -- torchrun pretrain.py    # runs it, and follows its output",
        ],
        {
            **_OF_A_LOG,
            "train.global_batch": "sequences a step, where a log lacks it",
            "train.seq_len": "their length, where a log lacks it",
            "model": "its shape, for a FLOP count",
            "device": "a shipped profile, for MFU",
        },
    ),
    "sync": (["sync hall1 hall2 experiment=acceptance"], {"experiment": "its name in MLflow"}),
    "classifier": (["classifier labelled.csv spam.safetensors --drop spam"], {}),
    "serve": (
        ["serve compare.baseline=baseline schedule.timezone=Asia/Shanghai"],
        {
            "schedule.nightly.cron": "when the nightly trial runs",
            "compare.baseline": "what each night is judged against",
            "schedule.notify": "failure or always: when SEATRIAL_WEBHOOK_URL is called",
        },
    ),
    "ui": (["ui ui.port=5001"], {"ui.port": "on 127.0.0.1", "home": "the folder of the runs"}),
    "model": (
        ["model model=deepseek_v3 train.seq_len=4096"],
        {**_MODEL, "train.seq_len": "the length at which FLOPs are counted"},
    ),
    "config": (["config preset=small"], {"preset": "demo, small or bench"}),
    "bundle": (
        ["bundle out=stick bundle.platform=aarch64 bundle.python=3.10"],
        {
            "bundle.forms": "any of node, full and data",
            "bundle.platform": "the site's: x86_64 or aarch64",
            "bundle.python": "the version of the site's Python that has torch",
        },
    ),
    "completion": (["completion bash"], {}),
}


def epilog_of(command: str) -> str:
    examples, keys = EXAMPLES[command]
    width = max(map(len, keys), default=0)
    sections = {
        "examples": [f"seatrial {example}" for example in examples],
        "main keys": [f"{key:<{width}}  {meaning}" for key, meaning in keys.items()],
    }
    return "\n\n".join(
        f"{title}:\n" + textwrap.indent("\n".join(lines), "  ")
        for title, lines in sections.items()
        if lines
    )
