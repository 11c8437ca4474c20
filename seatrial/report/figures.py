"""A result's headline figures in words, the same for the terminal and the page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from seatrial.core.results import Result
from seatrial.core.trace import PARTS

# Not `str.format`, which would take the dot in an arm's name for an attribute.
_SLOT = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")
_EMULATION_NOTE = (
    "Emulated: this run had another device's arithmetic on a CPU. Its losses and scores stand for "
    "that device. Its speed is modelled by the planner. Other timings are the host's."
)
_DEMO_NOTE = (
    "Demo: the exam is generated, and tests recall of invented facts that the demo corpus "
    "teaches. Its scores are not C-Eval scores."
)


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    basis: str
    note: str = ""


def headline_figures(result: Result) -> list[Figure]:
    parts = (
        _learning,
        _speed,
        _plan,
        _faults,
        _posttraining,
        _scores,
        _grounding,
        _preparation,
        _devices,
    )
    return [figure for part in parts for figure in part(result)]


def caveats(result: Result) -> list[str]:
    applies = {_EMULATION_NOTE: "emulates" in result.environment, _DEMO_NOTE: result.is_demo_exam}
    return [note for note, is_true in applies.items() if is_true]


def _step_parts(result: Result) -> list[tuple[str, float]]:
    names = {f"profile/{part}_seconds": part for part in PARTS}
    return [(part, result.metrics[name]) for name, part in names.items() if name in result.metrics]


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 60:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600} h {whole % 3600 // 60} min"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or value == int(value) else f"{value:.4g}"


def _figure(result: Result, name: str, label: str, form: str, note: str = "") -> Iterator[Figure]:
    """`note` may name other metrics in braces. It is left out if the run lacks one of them."""
    if name in result.metrics:
        try:
            note = _SLOT.sub(lambda slot: format(result.metrics[slot[1]], slot[2] or ""), note)
        except KeyError:
            note = ""
        yield Figure(label, format(result.metrics[name], form), result.basis.get(name, ""), note)


def _learning(result: Result) -> Iterator[Figure]:
    size = "{train/params:,} parameters, {train/tokens:,} tokens"
    yield from _figure(result, "train/val_loss", "Validation loss", ".3f", size)
    for name, label, error in (
        ("loss", "Predicted loss", "prediction_error"),
        ("bits_per_byte", "Predicted bits a byte", "bits_per_byte_error"),
    ):
        name, error, notes = f"scaling/predicted_{name}", f"scaling/{error}", []
        if f"{name}_low" in result.metrics:
            notes.append(f"90% interval {{{name}_low:.3f}} to {{{name}_high:.3f}}")
        if error in result.metrics:
            notes.append(f"made before the run; off by {{{error}:+.1%}}")
        yield from _figure(result, name, label, ".3f", "; ".join(notes))


def _speed(result: Result) -> Iterator[Figure]:
    spread = "median; quartiles {train/tokens_per_s_p25:,.0f} to {train/tokens_per_s_p75:,.0f}"
    yield from _figure(result, "train/tokens_per_s", "Tokens a second", ",.0f", spread)
    source = "datasheet" if result.environment.get("peak_source") == "datasheet" else "measured"
    peak = (
        f"of a {source} peak of {{train/peak_tflops:.3g}} TFLOP/s; causal {{train/mfu_causal:.3f}}"
    )
    yield from _figure(result, "train/mfu", "MFU", ".3f", peak)
    yield from _figure(result, "host/train/tokens_per_s", "The host's tokens a second", ",.0f")
    power = "at {energy/watts:,.0f} W; {energy/site_joules_per_token:.3g} with the site's PUE"
    yield from _figure(result, "energy/joules_per_token", "Joules a token", ".3g", power)
    yield from _figure(result, "energy/cost_per_billion_tokens", "Power's cost, 1B tokens", ",.2f")
    upsets = "restarts: {stability/restarts}; loss spikes: {stability/loss_spikes}"
    yield from _figure(result, "stability/goodput", "Goodput", ".1%", upsets)
    routing = "the busiest expert had {moe/imbalance:.2f} times an even share; means over the run"
    yield from _figure(result, "moe/dropped_share", "Dropped by experts", ".1%", routing)
    if parts := _step_parts(result):
        step = sum(seconds for _, seconds in parts)
        shares = ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in parts)
        yield Figure("Profiled step", f"{step * 1000:,.0f} ms", "measured", shares)
    for kind, kept in (("strong", "the global batch"), ("weak", "each rank's batch")):
        note = f"{{speedup/fewest_ranks}} to {{speedup/most_ranks}} ranks, keeping {kept}"
        label = f"{kind.title()} scaling efficiency"
        yield from _figure(result, f"speedup/{kind}_efficiency", label, ".1%", note)


def _plan(result: Result) -> Iterator[Figure]:
    is_checked = "plan/step_error" in result.metrics
    if is_checked or "train/steps" not in result.files:
        step = "measured {train/step_seconds:.3g}; off by {plan/step_error:+.0%}"
        size = "{plan/tokens_per_step:,} tokens; {plan/params:,} parameters"
        label = "Planned seconds a step"
        yield from _figure(result, "plan/step_seconds", label, ".3g", step if is_checked else size)
        memory = "measured {train/tensor_memory_gib:.3g}; off by {plan/memory_error:+.0%}"
        yield from _figure(result, "plan/memory_gib", "Planned GiB of tensors", ".3g", memory)
    if "train/steps" not in result.files:
        speed = "{plan/tokens_per_s:,.0f} tokens a second"
        yield from _figure(result, "plan/mfu", "Planned MFU", ".3f", speed)
    run = (
        "for {plan/tokens:.3g} tokens, at a goodput of {plan/goodput:.1%}, with "
        "{plan/failures:,.0f} failures and checkpoint.every={plan/checkpoint_every}"
    )
    yield from _figure(result, "plan/days", "Days", ",.1f", run)
    yield from _figure(result, "plan/energy_mwh", "MWh", ",.1f", "at the devices' rated power")
    parts = [name for name in ("device", "energy") if f"plan/{name}_cost" in result.metrics]
    costs = "; ".join(f"{name} {{plan/{name}_cost:,.0f}}" for name in parts)
    yield from _figure(result, "plan/cost", "Cost", ",.0f", costs)
    yield from _figure(result, "plan/runs", "Runs predicted", ",")
    errors = (
        "mean {plan/mean_error:.1%}, largest {plan/max_error:.1%}, of {plan/measured_runs:,} runs"
    )
    yield from _figure(result, "plan/median_error", "Median error", ".1%", errors)


def _faults(result: Result) -> Iterator[Figure]:
    if result.metrics.get("stability/interruptions"):
        resumes = (
            "interruptions: {stability/interruptions}; {stability/resume_success_rate:.0%} of "
            "resumes succeeded, in {stability/recovery_seconds:.1f} s on average"
        )
        yield from _figure(result, "stability/availability", "Availability", ".1%", resumes)
    noticed = "{drill/noticed} were noticed for what they were"
    yield from _figure(result, "drill/injected", "Faults injected", ",", noticed)
    if "drill/injected" in result.metrics or result.metrics.get("stability/interruptions"):
        cluster = (
            "on {projection/devices:,} devices that fail every {projection/mtbf_hours:.3g} h, at "
            "this run's costs and checkpoint.every={projection/checkpoint_every}"
        )
        yield from _figure(result, "projection/goodput", "Projected goodput", ".1%", cluster)


def _posttraining(result: Result) -> Iterator[Figure]:
    made = "model-generated, of {posttrain/synthesis/instructions:,} instructions"
    yield from _figure(result, "posttrain/synthesis/kept", "Synthetic samples kept", ",", made)
    held_out = "and {posttrain/sft_held_out:,} held out"
    yield from _figure(result, "posttrain/sft_samples", "SFT samples chosen", ",", held_out)
    picked = (
        "{posttrain/sft_loss_before:.3f} before; the weights of step {posttrain/sft_picked_step}"
    )
    yield from _figure(result, "posttrain/sft_loss_after", "Held-out SFT loss", ".3f", picked)
    for name, label in (
        ("reward", "Reward model's accuracy"),
        ("preference", "Preference accuracy"),
    ):
        name = f"posttrain/{name}_accuracy"
        note = f"held out; 95% interval {{{name}_low:.1%}} to {{{name}_high:.1%}}; chance is 50%"
        yield from _figure(result, name, label, ".1%", note)
    for side in ("chosen", "rejected"):
        name = f"posttrain/{side}_logprob"
        note = f"a held-out token; {{{name}_before:.3f}} before DPO"
        yield from _figure(result, f"{name}_after", f"{side.title()} log-probability", ".3f", note)
    for phase, label in (("sft", "SFT"), ("reward", "Reward model"), ("dpo", "DPO")):
        own = f"posttrain/{phase}"
        note = f"MFU {{{own}/mfu:.3f}}; goodput {{{own}/goodput:.0%}}; restarts: {{{own}/restarts}}"
        yield from _figure(result, f"{own}/tokens_per_s", f"{label}, tokens a second", ",.0f", note)
    yield from _beside(
        result, "posttrain/after", "posttrain/before", "after post-training", "before"
    )


def _grounding(result: Result) -> Iterator[Figure]:
    yield from _beside(result, "eval/graph", "eval", "with the graph", "without it")
    asked = "of {eval/questions:,}"
    yield from _figure(result, "eval/graph/grounded_questions", "Questions with paths", ",", asked)


def _beside(result: Result, own: str, other: str, this: str, that: str) -> Iterator[Figure]:
    """One sitting of the exam beside another."""
    ways = {
        "cloze_accuracy": "Cloze",
        "accuracy": "Accuracy",
        "exact_match": "Exact match",
        "f1": "F1",
    }
    for name, label in ways.items():
        interval = f"95% interval {{{own}/{name}_low:.1%}} to {{{own}/{name}_high:.1%}}"
        note = f"{interval}; {{{other}/{name}:.1%}} {that}"
        yield from _figure(result, f"{own}/{name}", f"{label} {this}", ".1%", note)


def exam_title(result: Result) -> str:
    exam = result.environment.get("exam", "ceval")
    return {"demo": "Demo exam", "ceval": "C-Eval", "cmmlu": "CMMLU", "mmlu": "MMLU"}.get(
        exam, exam
    )


def _scores(result: Result) -> Iterator[Figure]:
    metrics, exam, is_exam = result.metrics, exam_title(result), "eval/subjects" in result.metrics
    ways = {
        "eval/cloze_accuracy": "by cloze",
        "eval/accuracy": "by letter" if is_exam else "accuracy",
    }
    for name in (name for name in ways if name in metrics):
        low, high, chance = metrics[f"{name}_low"], metrics[f"{name}_high"], metrics["eval/chance"]
        verdict = (
            "above chance" if low > chance
            else "below chance" if high < chance
            else "cannot be told from chance"
        )  # fmt: skip
        note = (
            f"{verdict} ({chance:.0%}); 95% interval {low:.1%} to {high:.1%}; "
            f"{metrics[f'{name}_micro']:.1%} over {metrics['eval/questions']:,} questions"
        )
        if is_exam:
            note += f" in {metrics['eval/subjects']} subject{'s' * (metrics['eval/subjects'] != 1)}"
        if name == "eval/accuracy":
            note += f"; {metrics['eval/mean_shots']:.1f} examples a prompt"
        yield from _figure(result, name, f"{exam} {ways[name]}", ".1%", note)
    for name, label, form in (
        ("hard/accuracy", f"{exam} Hard", ".1%"),
        ("rotated_accuracy", "Over all rotations", ".1%"),
        ("circular_accuracy", "Right in every rotation", ".1%"),
        ("bits_per_byte", "Bits a byte of the answer", ".3f"),
        ("exact_match", f"{exam} exact match", ".1%"),
        ("f1", f"{exam} F1", ".1%"),
    ):
        note = f"95% interval {{eval/{name}_low:{form}}} to {{eval/{name}_high:{form}}}"
        yield from _figure(result, f"eval/{name}", label, form, note)
    shares = ", ".join(f"{letter} {{eval/chosen/{letter}:.0%}}" for letter in "ABCD")
    letters = f"chosen: {shares}; the letters have {{eval/letter_mass:.0%}} of the probability"
    yield from _figure(result, "eval/position_bias", "Position bias", ".0%", letters)
    if not {"eval/accuracy", "eval/f1"} & metrics.keys():
        yield from _figure(result, "eval/questions", f"{exam} questions", ",", "not scored")


def _preparation(result: Result) -> Iterator[Figure]:
    """The earlier stages' figures matter most where the run went no further."""
    kept = "{data/docs_kept:,} of {data/docs_in:,} documents kept"
    reused = "; reused from the store" if result.metrics.get("data/reused") else ""
    yield from _figure(result, "data/tokens", "Tokens of data", ",", kept + reused)
    if "train/steps" not in result.files:
        yield from _law(result)
        best = "its validation loss was {pilot/best_loss:.3f}"
        yield from _figure(result, "pilot/best_lr", "Best pilot's rate", "g", best)
        for name in (name for name in result.metrics if name.endswith("/outcome")):
            arm = name.removesuffix("/outcome")
            outcome = ("worse", "no detectable difference", "better")[int(result.metrics[name]) + 1]
            interval = (
                f"{outcome}; 95% interval {{{arm}/change_low:+.2%}} to {{{arm}/change_high:+.2%}}"
            )
            label = arm.replace("pilot/", "Pilot ")
            yield from _figure(result, f"{arm}/change", label, "+.2%", interval)
            if f"{arm}/change" not in result.metrics:
                yield Figure(label, outcome, result.basis.get(name, ""), "a run diverged")
    for name in (name for name in result.metrics if name.endswith("/training_saved")):
        interval = f"to the same held-out bits a byte; {{{name}_low:.0%}} to {{{name}_high:.0%}}"
        yield from _figure(
            result, name, f"Training saved, against {name.split('/')[1]}", ".0%", interval
        )


def _law(result: Result) -> Iterator[Figure]:
    budget = "for {scaling/budget_flops:.3g} FLOPs; "
    for name, label, form, note in (
        ("E", "Irreducible loss", ".3f", ""),
        ("alpha", "Size exponent", ".3f", ""),
        ("beta", "Tokens exponent", ".3f", ""),
        ("optimal_params", "Optimal parameters", ".3g", budget),
        ("optimal_tokens", "Optimal tokens", ".3g", budget),
    ):
        note += f"90% interval {{scaling/{name}_low:{form}}} to {{scaling/{name}_high:{form}}}"
        yield from _figure(result, f"scaling/{name}", label, form, note)
    form = "of a fit to the smaller ones; {scaling/points} runs in all"
    yield from _figure(result, "scaling/holdout_error", "Error on the largest runs", ".1%", form)


def _devices(result: Result) -> Iterator[Figure]:
    if "train/steps" in result.files:
        return
    for precision in ("bf16", "fp16", "fp32"):
        label = f"TFLOP/s in {precision}"
        yield from _figure(result, f"doctor/peak_tflops/{precision}", label, ".3g", "best matmul")
    yield from _figure(result, "doctor/memory_gb_per_s", "Memory, GB/s", ",.1f")
    for kind in ("all_reduce", "all_gather", "all_to_all"):
        note = f"over {{doctor/ranks}} ranks; latency {{doctor/{kind}_latency_us:,.0f}} µs"
        label = f"{kind.replace('_', '-').capitalize()}, GB/s"
        yield from _figure(result, f"doctor/{kind}_gb_per_s", label, ".3g", note)
    yield from _figure(result, "doctor/checkpoint_gb_per_s", "Checkpoints, GB/s", ".3g", "a rank")
    slow = "slow devices: {doctor/slow_devices}; slow links: {doctor/slow_links}"
    yield from _figure(result, "doctor/devices", "Devices measured", ",", slow)
