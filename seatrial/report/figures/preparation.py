"""The figures of what comes before the plan: the doctor, the data, the law and the pilots."""

from collections.abc import Iterator

from seatrial.core.results import Result
from seatrial.report.figures.figure import Figure, figure

_OUTCOMES = {-1: "worse", 0: "no detectable difference", 1: "better"}


def devices(result: Result) -> Iterator[Figure]:
    for precision in ("bf16", "fp16", "fp32"):
        label = f"TFLOP/s in {precision}"
        yield from figure(result, f"doctor/peak_tflops/{precision}", label, ".3g", "best matmul")
    yield from figure(result, "doctor/memory_gb_per_s", "Memory, GB/s", ",.1f")
    for kind in ("all_reduce", "all_gather", "all_to_all"):
        note = f"over {{doctor/ranks}} ranks; latency {{doctor/{kind}_latency_us:,.0f}} µs"
        label = f"{kind.replace('_', '-').capitalize()}, GB/s"
        yield from figure(result, f"doctor/{kind}_gb_per_s", label, ".3g", note)
    yield from figure(result, "doctor/checkpoint_gb_per_s", "Checkpoints, GB/s", ".3g", "a rank")
    slow = "slow devices: {doctor/slow_devices}; slow links: {doctor/slow_links}"
    yield from figure(result, "doctor/devices", "Devices measured", ",", slow)


def data(result: Result) -> Iterator[Figure]:
    kept = "{data/docs_kept:,} of {data/docs_in:,} documents kept"
    reused = "; reused from the store" if result.metrics.get("data/reused") else ""
    yield from figure(result, "data/tokens", "Tokens of data", ",", kept + reused)


def law(result: Result) -> Iterator[Figure]:
    budget = "for {scaling/budget_flops:.3g} FLOPs"
    for name, label, form, note in (
        ("E", "Irreducible loss", ".3f", ""),
        ("alpha", "Size exponent", ".3f", ""),
        ("beta", "Tokens exponent", ".3f", ""),
        ("optimal_params", "Optimal parameters", ".3g", budget),
        ("optimal_tokens", "Optimal tokens", ".3g", budget),
    ):
        yield from figure(result, f"scaling/{name}", label, form, note)
    fit = "of a fit to the smaller ones; {scaling/points} runs in all"
    yield from figure(result, "scaling/holdout_error", "Error on the largest runs", ".1%", fit)


def forecasts(result: Result) -> Iterator[Figure]:
    for name, label, error in (
        ("loss", "Predicted loss", "prediction_error"),
        ("bits_per_byte", "Predicted bits a byte", "bits_per_byte_error"),
    ):
        note = f"made before the run; off by {{scaling/{error}:+.1%}}"
        yield from figure(result, f"scaling/predicted_{name}", label, ".3f", note)


def pilots(result: Result) -> Iterator[Figure]:
    best = "its validation loss was {pilot/best_loss:.3f}"
    yield from figure(result, "pilot/best_lr", "Best pilot's rate", "g", best)
    for name in (name for name in result.metrics if name.endswith("/outcome")):
        arm, outcome = name.removesuffix("/outcome"), _OUTCOMES[int(result.metrics[name])]
        label = arm.replace("pilot/", "Pilot ")
        yield from figure(result, f"{arm}/change", label, "+.2%", outcome)
        if f"{arm}/change" not in result.metrics:
            yield Figure(name, label, outcome, result.basis.get(name, ""), "a run diverged")


def savings(result: Result) -> Iterator[Figure]:
    for name in (name for name in result.metrics if name.endswith("/training_saved")):
        label = f"Training saved, against {name.split('/')[1]}"
        yield from figure(result, name, label, ".0%", "to the same held-out bits a byte")
