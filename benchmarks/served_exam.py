"""An exam through a real llama.cpp server, beside the same exam run here, both in fp32.

The model must be of Llama's family with SmolLM's tokenizer. The questions are the first few of
every subject. Fails if a prompt differs, or if under 98% of the predictions agree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from seatrial.flows.servers import free_port
from seatrial.stages.evaluate import find_model

LEAST_AGREEMENT = 0.98
LOADING_SECONDS = 300


def write_gguf(folder: Path, file: Path) -> None:
    import gguf
    from safetensors.torch import load_file
    from transformers import AutoTokenizer

    config = json.loads((folder / "config.json").read_bytes())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    saved = json.loads((folder / "tokenizer.json").read_bytes())
    vocab, special = saved["model"]["vocab"], {one["id"] for one in saved["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_token_types([kinds[n in special] for n in range(len(vocab))])
    writer.add_token_merges(saved["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := AutoTokenizer.from_pretrained(folder).chat_template:
        writer.add_chat_template(template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights = tensor.float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            halves = weights.unflatten(0, (-1, 2, config["hidden_size"] // heads // 2))
            weights = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(program: str, model: Path, log: Path) -> Iterator[str]:
    port, threads = free_port(), os.environ.get("OMP_NUM_THREADS", "2")
    command = [program, "--model", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "8192", "--parallel", "1", "--threads", threads, "--cache-ram", "0"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + LOADING_SECONDS
            while not is_healthy(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(url: str) -> bool:
    with suppress(requests.RequestException):
        return requests.get(url, timeout=5).ok
    return False


def seatrial(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", "seatrial", *arguments], check=False).returncode


def sit(out: Path, *overrides: str) -> list[dict]:
    if status := seatrial("eval", *overrides, f"out={out}"):
        sys.exit(status)
    return list(map(json.loads, (out / "eval/predictions.jsonl").read_bytes().splitlines()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exam", help="C-Eval's folder")
    parser.add_argument("overrides", nargs="*", help="more for both runs, such as eval.chat=true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--server", default="llama-server", help="conda-forge's llama.cpp has it")
    parser.add_argument("--each", type=int, default=2, help="questions of each subject")
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keeps the two runs")
    args = parser.parse_args()
    same = [f"eval.path={args.exam}", f"eval.limit={args.each}", f"eval.shots={args.shots}"]
    same += ["eval.cloze=false", *args.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        out, model = args.out or Path(scratch), Path(scratch) / "model.gguf"
        local = sit(out / "local", f"eval.model={args.model}", *same)
        write_gguf(find_model(args.model), model)
        with llama_server(args.server, model, Path(scratch) / "server.log") as url:
            served = sit(out / "served", f"eval.endpoint={url}", "eval.model=served", *same)
        seatrial("compare", str(out / "local"), str(out / "served"), f"out={out / 'compared'}")

    pairs = list(zip(local, served, strict=True))
    agreed = sum(ours["prediction"] == theirs["prediction"] for ours, theirs in pairs)
    gaps = sorted(
        abs(ours["logprobs"][letter] - value)
        for ours, theirs in pairs
        for letter, value in theirs["logprobs"].items()
    )
    chosen = Counter(one["prediction"] for one in local)
    subjects = {one["subject"] for one in local}
    print(f"{agreed} of {len(pairs)} predictions agree, in {len(subjects)} subjects")
    print(f"local predictions: {dict(sorted(chosen.items()))}")
    print(f"always giving the commonest would agree on {max(chosen.values())}")
    if gaps:
        middle = gaps[len(gaps) // 2]
        print(f"{len(gaps)} log-probabilities: median gap {middle:.1e}, largest {gaps[-1]:.1e}")
    is_chat = "eval.chat=true" in args.overrides  # the server then applies the template
    other_prompts = 0 if is_chat else sum(a["prompt"] != b["prompt"] for a, b in pairs)
    print(f"prompts that differ: {other_prompts}")
    return int(other_prompts > 0 or agreed < LEAST_AGREEMENT * len(pairs))


if __name__ == "__main__":
    sys.exit(main())
