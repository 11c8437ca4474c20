"""A screen's metrics and files, and the estimate of what its bad nodes would cost."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from seatrial.core.results import Findings
from seatrial.core.writing import write_atomically, write_csv
from seatrial.stages.screen.record import Finding, Node, Screen
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.screen.standards import QUANTITIES

EXCLUDE_FILE = "exclude.txt"
_COLUMNS = ("check", "device", "serial", "port", "figure", "limit", "unit", "message")
_ENDINGS = {"TFLOP/s": "_tflops", "GB/s": "_gb_per_s", "tokens/s": "_tokens_per_s", "": ""}
_SETS_THE_PACE = ("matmul", "training")
_CARRIES_TRAFFIC = ("link", "uplink", "rail", "collectives", "device_links")
_STOPS_A_RUN = (
    *("dead", "hung", "crashed", "devices", "link_downs", "link_ups", "ecc_uncorrected"),
    *("arithmetic", "bits", "memory_pattern", "garbled", "loss"),
)


def findings_of(screen: Screen, spec: ScreenSpec, out: Path) -> Findings:
    write_atomically(record := out / "screen.json", screen.model_dump_json())
    failed = "".join(f"{node.host}\n" for node in screen.having("fail") if node.is_named)
    write_atomically(out / EXCLUDE_FILE, failed)
    files = {"screen/screen": record, "screen/exclude": out / EXCLUDE_FILE}
    for name, (header, rows) in _tables(screen).items():
        files[f"screen/{name}"] = write_csv(out / f"{name}.csv", header, map(_as_text, rows))
    hosts = ", ".join(node.host for node in screen.nodes if not node.is_earlier)
    environment = {"hosts": hosts} | ({"device": screen.device} if screen.device else {})
    return Findings(screen_metrics(screen), _cost(screen, spec), files, environment)


def screen_metrics(screen: Screen) -> dict[str, float]:
    faults = sum(one.outcome == "fail" for one in screen.fabric)
    metrics: dict[str, float] = {
        "nodes": len(screen.nodes),
        "nodes_passed": len(screen.having("pass")),
        "nodes_suspect": len(screen.having("suspect")),
        "nodes_failed": len(screen.having("fail")),
        "fabric_faults": faults,
        "fabric_doubts": len(screen.fabric) - faults,
        "rounds": screen.rounds,
    }
    if any(node.was for node in screen.nodes):
        changes = [(node.was, node.outcome) for node in screen.nodes if node.was]
        metrics["nodes_earlier"] = sum(node.is_earlier for node in screen.nodes)
        metrics["nodes_repaired"] = sum(was != now == "pass" for was, now in changes)
        metrics["nodes_newly_failed"] = sum(was != now == "fail" for was, now in changes)
    for name, quantity in QUANTITIES.items():
        if standard := screen.standards.get(name):
            metrics[name + _ENDINGS[quantity.unit]] = standard.usual
    for tier in ("link", "uplink"):
        if rails := [one.usual for key, one in screen.standards.items() if key.startswith(tier)]:
            metrics[f"{tier}_gb_per_s"] = min(rails)
    for group in screen.groups[-1:]:
        metrics["group_nodes"] = group.nodes
        for timing in sorted(group.timings, key=lambda one: one.size_bytes):  # the largest stands
            metrics[f"{timing.kind}_gb_per_s"] = timing.bus_gb_per_s
            metrics[f"{timing.kind}_tail"] = timing.tail_seconds / timing.seconds
    if degrees := [w.celsius for node in screen.nodes for w in node.windows if w.celsius]:
        metrics["highest_temperature_c"] = max(degrees)
    return {f"screen/{name}": value for name, value in metrics.items()}


def _cost(screen: Screen, spec: ScreenSpec) -> dict[str, float]:
    """Every step waits for the slowest device, and for the slowest link."""
    failed = screen.having("fail")
    faults = [one for node in failed for one in node.findings] + screen.fabric
    if not (faults := [one for one in faults if one.outcome == "fail"]):
        return {}

    def slowdown(checks: Sequence[str]) -> float:
        own = (one for one in faults if one.check in checks)
        return max([0, *(one.usual / one.figure - 1 for one in own if one.usual and one.figure)])

    kept = (1 - spec.link_share) * slowdown(_SETS_THE_PACE)
    kept += spec.link_share * slowdown(_CARRIES_TRAFFIC)
    cost = {
        "run_days": spec.run_days,
        "slowdown_if_kept": kept,
        "days_lost_if_kept": kept * spec.run_days,
    }
    cost["nodes_that_would_stop_it"] = sum(
        any(one.outcome == "fail" and one.check in _STOPS_A_RUN for one in node.findings)
        for node in failed
    )
    if left := len(screen.nodes) - len(failed):
        cost["days_lost_if_excluded"] = spec.run_days * len(failed) / left
    return {f"screen/{name}": value for name, value in cost.items()}


def _tables(screen: Screen) -> dict[str, tuple[Sequence[str], Iterable[Sequence[object]]]]:
    figures = [
        name for name in (*QUANTITIES, "link") if any(name in n.figures for n in screen.nodes)
    ]

    def of_node(node: Node) -> list[object]:
        gravest = _cells(node.findings[0]) if node.findings else [None] * len(_COLUMNS)
        return [
            node.host,
            node.outcome,
            *gravest,
            node.rack,
            node.was,
            *map(node.figures.get, figures),
        ]

    named = [(node.host, one) for node in screen.nodes for one in node.findings]
    named += [("", one) for one in screen.fabric]
    timed = ("kind", "size_bytes", "seconds", "tail_seconds", "bus_gb_per_s", "calls")
    sensed = ("seconds", "tflops", "watts", "celsius", "mhz")
    return {
        "nodes": (
            ("host", "outcome", *_COLUMNS, "rack", "was", *figures),
            map(of_node, screen.nodes),
        ),
        "findings": (
            ("host", "outcome", *_COLUMNS),
            ([host, one.outcome, *_cells(one)] for host, one in named),
        ),
        "links": (("round", "first", "second", "rail", "gb_per_s", "latency_us"), _links(screen)),
        "collectives": (
            ("nodes", *timed),
            ([g.nodes, *(vars(t)[key] for key in timed)] for g in screen.groups for t in g.timings),
        ),
        "burn": (
            ("host", *sensed),
            ([n.host, *(vars(w)[key] for key in sensed)] for n in screen.nodes for w in n.windows),
        ),
    }


def _cells(finding: Finding) -> list[object]:
    return [getattr(finding, name) for name in _COLUMNS]


def _links(screen: Screen) -> Iterator[Sequence[object]]:
    for pair in screen.pairs:
        for rail, rate in enumerate(pair.gb_per_s or [0]):
            yield pair.round, *pair.hosts, rail, rate, next(iter(pair.latency_us[rail:]), None)


def _as_text(row: Sequence[object]) -> list[object]:
    """A host's or a rack's name must not become a spreadsheet's formula."""
    return [f"'{x}" if isinstance(x, str) and re.match(r"\s*[=+@-]", x) else x for x in row]
