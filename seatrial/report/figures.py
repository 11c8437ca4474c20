"""A result's figures, each with its basis and uncertainty, for the terminal and the page."""

import re
from collections.abc import Iterator

from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Result
from seatrial.report.formatting import Figure, figure, filled
from seatrial.report.plan_figures import plan_figures
from seatrial.report.terminal import duration
from seatrial.stages.importing.metrics import FINAL_LOSS
from seatrial.stages.train.metrics import DRIFT, PER_DEVICE, SLOWEST, SUSTAINED
from seatrial.stages.verdict.reliability import RULE_OF_THREE
from seatrial.training.records import PARTS

_COLLECTIVE = re.compile(r"doctor/(\w+)_latency_us")

_EMULATION_NOTE = tr(
    "Emulated: this run had another device's arithmetic on a CPU. Its losses and scores are "
    "approximate, and unchecked on that device. Its speed is modelled by the planner. Other "
    "timings are the host's."
)
_FP8_NOTE = tr("fp8 was emulated, with its products in fp32. The speed says nothing of real fp8.")
_IMPORT_NOTE = tr(
    "Imported: these figures are read from another tool's output. seatrial measured none."
)
_DEMO_NOTE = tr(
    "Demo: the exam is generated, and tests recall of invented facts that the demo corpus "
    "teaches. Its scores are not C-Eval scores."
)

_OUTCOMES = {-1: "worse", 0: "no detectable difference", 1: "better"}

_TITLES = {"demo": tr("Demo exam"), "ceval": "C-Eval", "cmmlu": "CMMLU", "mmlu": "MMLU"}
_WAYS = {
    "cloze_accuracy": "Cloze",
    "accuracy": "Accuracy",
    "exact_match": "Exact match",
    "f1": "F1",
}

PHASES = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO"}
_ABILITIES = {
    "logic": tr("Held-out loss in logic"),
    "cognition": tr("Held-out loss in cognition"),
    "understanding": tr("Held-out loss in understanding"),
}
_ACCURACIES = {"reward": "Reward model's accuracy", "preference": "Preference accuracy"}


def headline_figures(result: Result) -> list[Figure]:
    """The earlier stages' figures matter most where the run went no further."""
    earlier = (law, pilots, devices)
    parts = (
        learning,
        forecasts,
        speed,
        stability,
        plan_figures,
        posttraining,
        scores,
        data,
        *(() if "train/steps" in result.files and not result.is_imported else earlier),
        savings,
    )
    return [figure for part in parts for figure in part(result)]


def caveats(result: Result) -> list[str]:
    applies = {
        _EMULATION_NOTE: "emulates" in result.environment,
        _FP8_NOTE: "fp8=torchao_emulated" in result.environment.get("kernels", ""),
        _IMPORT_NOTE: result.is_imported,
        _DEMO_NOTE: result.is_demo_exam,
    }
    return [note for note, is_true in applies.items() if is_true]


def devices(result: Result) -> Iterator[Figure]:
    for precision in ("fp8", "bf16", "fp16", "fp32"):
        label = tr("TFLOP/s in {}", precision)
        yield from figure(result, f"doctor/peak_tflops/{precision}", label, ".3g", "best matmul")
    yield from figure(result, "doctor/memory_gb_per_s", "Memory, GB/s", ",.1f")
    timed = (x[1] for x in map(_COLLECTIVE.fullmatch, result.metrics) if x)
    for kind in dict.fromkeys(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", *timed]):
        note = tr(
            "over {} ranks; latency {} µs", "{doctor/ranks}", f"{{doctor/{kind}_latency_us:,.0f}}"
        )
        label = tr("{}, GB/s", tr(kind.replace("_", "-").capitalize()))
        yield from figure(result, f"doctor/{kind}_gb_per_s", label, ".3g", note)
    algorithm = tr("the algorithm's bandwidth, and not the bus's")
    yield from figure(result, "doctor/algorithm_gb_per_s", "Collective, GB/s", ".3g", algorithm)
    yield from figure(result, "doctor/checkpoint_gb_per_s", "Checkpoints, GB/s", ".3g", "a rank")
    slow = tr("slow devices: {}; slow links: {}", "{doctor/slow_devices}", "{doctor/slow_links}")
    yield from figure(result, "doctor/devices", "Devices measured", ",", slow)


def data(result: Result) -> Iterator[Figure]:
    kept = tr("{} of {} documents kept", "{data/docs_kept:,}", "{data/docs_in:,}")
    reused = tr("; reused from the store") if result.metrics.get("data/reused") else ""
    yield from figure(result, "data/tokens", "Tokens of data", ",", kept + reused)


def law(result: Result) -> Iterator[Figure]:
    budget = tr("for {} FLOPs", "{scaling/budget_flops:.3g}")
    for name, label, form, note in (
        ("E", "Irreducible loss", ".3f", ""),
        ("alpha", "Size exponent", ".3f", ""),
        ("beta", "Tokens exponent", ".3f", ""),
        ("optimal_params", "Optimal parameters", ".3g", budget),
        ("optimal_tokens", "Optimal tokens", ".3g", budget),
    ):
        yield from figure(result, f"scaling/{name}", label, form, note)
    fit = tr("of a fit to the smaller ones; {} runs in all", "{scaling/points}")
    yield from figure(result, "scaling/holdout_error", "Error on the largest runs", ".1%", fit)


def forecasts(result: Result) -> Iterator[Figure]:
    for name, label, error in (
        ("loss", "Predicted loss", "prediction_error"),
        ("bits_per_byte", "Predicted bits a byte", "bits_per_byte_error"),
    ):
        note = tr("made before the run; off by {}", f"{{scaling/{error}:+.1%}}")
        yield from figure(result, f"scaling/predicted_{name}", label, ".3f", note)


def pilots(result: Result) -> Iterator[Figure]:
    best = tr("its validation loss was {}", "{pilot/best_loss:.3f}")
    yield from figure(result, "pilot/best_lr", "Best pilot's rate", "g", best)
    for name in (name for name in result.metrics if name.endswith("/outcome")):
        arm, outcome = name.removesuffix("/outcome"), _OUTCOMES[int(result.metrics[name])]
        label = tr("Pilot {}", arm.removeprefix("pilot/"))
        yield from figure(result, f"{arm}/change", label, "+.2%", outcome)
        if f"{arm}/change" not in result.metrics:
            yield Figure(name, label, outcome, result.basis.get(name, ""), "a run diverged")


def savings(result: Result) -> Iterator[Figure]:
    for name in (name for name in result.metrics if name.endswith("/training_saved")):
        label = tr("Training saved, against {}", name.split("/")[1])
        yield from figure(result, name, label, ".0%", "to the same held-out bits a byte")


def learning(result: Result) -> Iterator[Figure]:
    size = tr("{} parameters, {} tokens", "{train/params:,}", "{train/tokens:,}")
    seeds = tr("the pilots' seeds deviate by {}", "{pilot/seed_noise:.2%}")
    at = filled(tr("at step {}", "{train/val_step:,}"), result)
    yield from figure(result, "train/val_loss", "Validation loss", ".3f", at or size, seeds)
    yield from figure(result, FINAL_LOSS, "Last training loss", ".3f", size)
    blind = tr("the same captions, each under another's picture")
    yield from figure(
        result, "train/val_loss_shuffled_pictures", "With shuffled pictures", ".3f", blind
    )
    routing = tr(
        "the busiest expert had {} times an even share; means over the run", "{moe/imbalance:.2f}"
    )
    yield from figure(result, "moe/dropped_share", "Dropped by experts", ".1%", routing)


def speed(result: Result) -> Iterator[Figure]:
    evenness = tr("slowest 1% {}; drift {}", f"{{{SLOWEST}:,.0f}}", f"{{{DRIFT}:+.1%}}")
    each = tr("{} a device", f"{{{PER_DEVICE}:,.0f}}")
    rates = [
        *figure(result, SUSTAINED, "Sustained tokens a second", ",.0f", each, evenness),
        *_throughput(result, "train/tokens_per_s", "Tokens a second"),
    ]
    yield from rates[:1]
    peak = tr(
        "of a measured peak of {} TFLOP/s, whose own error is left out", "{train/peak_tflops:.3g}"
    )
    if result.environment.get("peak_source") == "datasheet":
        peak = tr("of a datasheet peak of {} TFLOP/s", "{train/peak_tflops:,.0f}")
    peak += tr("; causal {}", "{train/mfu_causal:.3f}")
    peak += filled(tr("; the trainer's own is {}", "{trainer/mfu:.3f}"), result)
    is_masked = "train/masked_flops_share" in result.metrics  # each step then has other FLOPs
    if is_masked:
        peak += tr("; without the {} of FLOPs that masks spare", "{train/masked_flops_share:.0%}")
    yield from figure(
        result, "train/mfu", "MFU", ".3f", peak, "" if is_masked else _mfu_quartiles(result)
    )
    yield from rates[1:]
    yield from _imported_speed(result) if result.is_imported else ()
    stalls = tr("waiting for input took {} of the steps", "{train/input_stall_share:.1%}")
    yield from figure(result, "train/pictures_per_s", "Pictures a second", ",.1f", stalls)
    yield from _throughput(result, "host/train/tokens_per_s", "The host's tokens a second")
    power = tr(
        "at {} W; {} with the site's PUE",
        "{energy/watts:,.0f}",
        "{energy/site_joules_per_token:.3g}",
    )
    yield from figure(result, "energy/joules_per_token", "Joules a token", ".3g", power)
    yield from figure(result, "energy/cost_per_billion_tokens", "Power's cost, 1B tokens", ",.2f")
    yield from _profiled_step(result)
    for kind, label, kept in (
        ("strong", "Strong scaling efficiency", tr("the global batch")),
        ("weak", "Weak scaling efficiency", tr("each rank's batch")),
    ):
        note = tr(
            "{} to {} ranks, keeping {}", "{speedup/fewest_ranks}", "{speedup/most_ranks}", kept
        )
        yield from figure(result, f"speedup/{kind}_efficiency", label, ".1%", note)


def _imported_speed(result: Result) -> Iterator[Figure]:
    """A trainer's own figures follow its own conventions."""
    metrics, as_printed = result.metrics, tr("as the trainer printed it")
    yield from figure(result, "train/step_seconds", "Seconds a step", ".4g", "the median step")
    if SUSTAINED not in metrics:
        yield from figure(result, PER_DEVICE, "Tokens a second a device", ",.0f", as_printed)
    own = tr("by our FLOP count")
    own += filled(tr("; the trainer's own is {}", "{trainer/tflops_per_device:.4g}"), result)
    yield from figure(result, "train/tflops_per_device", "TFLOP/s a device", ".4g", own)
    for name, label, form in (
        ("mfu", "The trainer's MFU", ".3f"),
        ("tflops_per_device", "The trainer's TFLOP/s a device", ".4g"),
    ):
        if f"train/{name}" not in metrics:
            yield from figure(result, f"trainer/{name}", label, form, as_printed)
    yield from figure(
        result, "trainer/run_seconds", "The trainer's total seconds", ",.0f", as_printed
    )


def stability(result: Result) -> Iterator[Figure]:
    upsets = tr(
        "unplanned restarts: {}; loss spikes: {}",
        "{stability/interruptions}",
        "{stability/loss_spikes}",
    )
    yield from figure(result, "stability/goodput", "Goodput", ".1%", upsets)
    steady = tr("without start-up, validation and planned stops")
    if result.is_imported:
        steady = tr("by the log's timestamps, without start-up and planned stops")
    yield from figure(result, "stability/steady_goodput", "Steady goodput", ".1%", steady)
    if result.is_imported:
        again = tr("as far as the log shows; steps repeated: {}", "{stability/repeated_steps:,}")
        yield from figure(result, "stability/restarts", "Restarts", ",", again)
        bad = tr("steps with a NaN or a zero loss: {}", "{stability/bad_steps:,}")
        yield from figure(result, "stability/loss_spikes", "Loss spikes", ",", bad)
    yield from figure(result, "host/stability/goodput", "The host's goodput", ".1%", upsets)
    if result.metrics.get("stability/interruptions"):
        resumes = tr(
            "interruptions: {}; {} of resumes succeeded, in {} s on average",
            "{stability/interruptions}",
            "{stability/resume_success_rate:.0%}",
            "{stability/recovery_seconds:.1f}",
        )
        yield from figure(result, "stability/availability", "Availability", ".1%", resumes)
    noticed = tr("{} were noticed for what they were", "{drill/noticed}")
    yield from figure(result, "drill/injected", "Faults injected", ",", noticed)
    if "drill/injected" in result.metrics or result.metrics.get("stability/interruptions"):
        cluster = tr(
            "on {} devices assumed to fail every {} h, at this run's costs and checkpoint.every={}",
            "{projection/devices:,}",
            "{projection/mtbf_hours:.3g}",
            "{projection/checkpoint_every}",
        )
        yield from figure(result, "projection/goodput", "Projected goodput", ".1%", cluster)


def what_no_failure_shows(result: Result) -> str:
    wall = result.metrics.get("stability/wall_seconds")
    upsets = "restarts" if result.is_imported else "interruptions"  # a log may not say why
    if not wall or result.status != "ok" or result.metrics.get(f"stability/{upsets}"):
        return ""
    return tr(
        "No failure in {} shows only that failures average over {} apart (95%).",
        duration(wall),
        duration(wall / RULE_OF_THREE),
    )


def _throughput(result: Result, name: str, label: str) -> Iterator[Figure]:
    quartiles = tr("median; quartiles {} to {}", f"{{{name}_p25:,.0f}}", f"{{{name}_p75:,.0f}}")
    return figure(result, name, label, ",.0f", spread=quartiles)


def _mfu_quartiles(result: Result) -> str:
    """MFU is throughput times a constant. A measured peak has an error of its own."""
    names = ("mfu", "tokens_per_s", "tokens_per_s_p25", "tokens_per_s_p75")
    mfu, median, low, high = (result.metrics.get(f"train/{name}", 0) for name in names)
    return (
        tr("steps' quartiles {:.3f} to {:.3f}", mfu * low / median, mfu * high / median)
        if low
        else ""
    )


def _profiled_step(result: Result) -> Iterator[Figure]:
    parts = {part: result.metrics.get(f"profile/{part}_seconds", 0) for part in PARTS}
    if step := sum(parts.values()):
        shares = tr("; ").join(tr("{} {:.1%}", tr(name), x / step) for name, x in parts.items())
        yield Figure("profile", "Profiled step", tr("{:,.0f} ms", step * 1000), "measured", shares)


def exam_title(result: Result) -> str:
    if result.environment.get("exam_subjects") == "own":  # only its layout is the named exam's
        return tr("Your exam")
    exam = result.environment.get("exam", "ceval")
    return _TITLES.get(exam, exam)


def scores(result: Result) -> Iterator[Figure]:
    exam = exam_title(result)
    yield from _accuracies(result, exam)
    for name, label, form in (
        ("hard/accuracy", tr("{} Hard", exam), ".1%"),
        ("rotated_accuracy", "Over all rotations", ".1%"),
        ("circular_accuracy", "Right in every rotation", ".1%"),
        ("bits_per_byte", "Bits a byte of the answer", ".3f"),
        ("exact_match", tr("{} exact match", exam), ".1%"),
        ("f1", tr("{} F1", exam), ".1%"),
    ):
        yield from figure(result, f"eval/{name}", label, form)
    chosen = [name for name in result.metrics if name.startswith("eval/chosen/")]
    shares = ", ".join(f"{x} {{eval/chosen/{x}:.0%}}" for x in [n[-1] for n in chosen] or "ABCD")
    letters = tr(
        "chosen: {}; the letters have {} of the probability", shares, "{eval/letter_mass:.0%}"
    )
    yield from figure(result, "eval/position_bias", "Position bias", ".0%", letters)
    if not {"eval/accuracy", "eval/f1"} & result.metrics.keys():
        yield from figure(result, "eval/questions", tr("{} questions", exam), ",", "not scored")
    yield from beside(result, "eval/graph", "eval", tr("with the graph"), tr("without it"))
    asked = tr("of {}", "{eval/questions:,}")
    yield from figure(result, "eval/graph/grounded_questions", "Questions with paths", ",", asked)


def beside(result: Result, own: str, other: str, this: str, that: str) -> Iterator[Figure]:
    """One score of the exam beside another."""
    for name, label in _WAYS.items():
        note = tr("{} {}", f"{{{other}/{name}:.1%}}", that)
        yield from figure(result, f"{own}/{name}", tr("{} {}", tr(label), this), ".1%", note)


def _accuracies(result: Result, exam: str) -> Iterator[Figure]:
    metrics = result.metrics
    subjects = metrics.get("eval/subjects")
    ways = {
        "eval/cloze_accuracy": "by cloze",
        "eval/accuracy": tr("by letter") if subjects else "accuracy",
    }
    for name in (name for name in ways if name in metrics):
        low, high, chance = metrics[f"{name}_low"], metrics[f"{name}_high"], metrics["eval/chance"]
        chance = metrics.get(name.replace("accuracy", "chance"), chance)
        verdict = (
            tr("above chance") if low > chance
            else tr("below chance") if high < chance
            else tr("cannot be told from chance")
        )  # fmt: skip
        note = tr(
            "{} ({:.0%}); {:.1%} over {:,} questions",
            verdict,
            chance,
            metrics[f"{name}_micro"],
            metrics["eval/questions"],
        )
        if subjects:
            note += ngettext(" in {} subject", " in {} subjects", subjects)
        if name == "eval/accuracy":
            note += tr("; {:.1f} examples a prompt", metrics["eval/mean_shots"])
        yield from figure(result, name, tr("{} {}", exam, tr(ways[name])), ".1%", note)


def posttraining(result: Result) -> Iterator[Figure]:
    made = tr("model-generated, of {} instructions", "{posttrain/synthesis/instructions:,}")
    yield from figure(result, "posttrain/synthesis/kept", "Synthetic samples kept", ",", made)
    asked = tr("model-labelled, of {} questions", "{posttrain/golden/questions:,}")
    yield from figure(result, "posttrain/golden/kept", "Answers to golden templates", ",", asked)
    held_out = tr("and {} held out", "{posttrain/sft_held_out:,}")
    yield from figure(result, "posttrain/sft_samples", "SFT samples chosen", ",", held_out)
    picked = tr(
        "{} before; the weights of step {}",
        "{posttrain/sft_loss_before:.3f}",
        "{posttrain/sft_picked_step}",
    )
    yield from figure(result, "posttrain/sft_loss_after", "Held-out SFT loss", ".3f", picked)
    for ability, label in _ABILITIES.items():
        own = f"posttrain/abilities/{ability}"
        slots = (f"{{{own}/{name}}}" for name in ("loss_before:.3f", "kept:,", "samples:,"))
        note = tr("{} before; {} of {} samples kept", *slots)
        yield from figure(result, f"{own}/loss_after", label, ".3f", note)
    for name, label in _ACCURACIES.items():
        note = tr("held out; chance is 50%")
        yield from figure(result, f"posttrain/{name}_accuracy", label, ".1%", note)
    for side in ("chosen", "rejected"):
        name = f"posttrain/{side}_logprob"
        note = tr("a held-out token; {} before DPO", f"{{{name}_before:.3f}}")
        yield from figure(
            result, f"{name}_after", tr("{} log-probability", tr(side.title())), ".3f", note
        )
    for phase, label in PHASES.items():
        own = f"posttrain/{phase}"
        note = tr(
            "MFU {}; goodput {}; restarts: {}",
            f"{{{own}/mfu:.3f}}",
            f"{{{own}/goodput:.0%}}",
            f"{{{own}/restarts}}",
        )
        name = f"{own}/tokens_per_s"
        quartiles = tr("quartiles {} to {}", f"{{{name}_p25:,.0f}}", f"{{{name}_p75:,.0f}}")
        yield from figure(
            result, name, tr("{}, tokens a second", tr(label)), ",.0f", note, quartiles
        )
    yield from beside(
        result, "posttrain/after", "posttrain/before", tr("after post-training"), tr("before")
    )
