"""A screen in words: its figures, its headline, and the lines for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from seatrial.core.messages import tr
from seatrial.core.results import Result
from seatrial.report.formatting import Figure, figure
from seatrial.stages.screen.record import Finding, Screen, outcome_in

_MOST_LINES = 30
_MOST_HOSTS = 10


def status_of(result: Result) -> str:
    """A screen that ran to its end is not OK for that."""
    is_screen = result.status == "ok" and result.command.split()[1:2] == ["screen"]
    return (is_screen and outcome_in(result)) or result.status


def screen_figures(result: Result) -> list[Figure]:
    of = tr("of {}; suspect: {}", "{screen/nodes}", "{screen/nodes_suspect}")
    fabric = tr("faults of the fabric: {}", "{screen/fabric_faults}")
    stopping = tr(
        "on a run of {} days; nodes that would stop or spoil it: {}",
        "{screen/run_days:g}",
        "{screen/nodes_that_would_stop_it}",
    )
    group = tr(
        "over {} nodes; the tail is {} times the median",
        "{screen/group_nodes}",
        "{screen/all_reduce_tail:.2f}",
    )
    usual = tr("the fleet's median")
    rows = (
        ("nodes_passed", tr("Nodes passed"), ",", of),
        ("nodes_failed", tr("Nodes failed"), ",", fabric),
        ("days_lost_if_kept", tr("Days lost with the failed nodes"), ",.1f", stopping),
        ("days_lost_if_excluded", tr("Days lost without them"), ",.1f", ""),
        ("matmul_tflops", tr("Sustained TFLOP/s"), ".3g", usual),
        ("link_gb_per_s", tr("Between two nodes, GB/s"), ".3g", usual),
        ("all_reduce_gb_per_s", tr("All-reduce over the cluster, GB/s"), ".3g", group),
    )
    return [one for name, *rest in rows for one in figure(result, f"screen/{name}", *rest)]


def screen_headline(screen: Screen) -> str:
    failed, doubted = screen.having("fail"), screen.having("suspect")
    hosts = [node.host for node in failed or doubted]
    named = ", ".join(hosts[:_MOST_HOSTS]) + "…" * (len(hosts) > _MOST_HOSTS)
    counts = tr(
        "Of {} nodes, {} failed and {} are suspect.", len(screen.nodes), len(failed), len(doubted)
    )
    return tr(" ").join(filter(None, [counts, named, *(one.message for one in screen.fabric[:1])]))


def gravest_first(screen: Screen) -> list[tuple[str, Finding]]:
    named = [(tr("fabric"), one) for one in screen.fabric]
    named += [(node.host, one) for node in screen.nodes for one in node.findings]
    return sorted(named, key=lambda pair: pair[1].outcome != "fail")


def screen_lines(screen: Screen, exclude: Path) -> Iterator[str]:
    # Each node's gravest, so that one with many findings hides no other.
    firsts = {id(node.findings[0]) for node in screen.nodes if node.findings}
    firsts |= {*map(id, screen.fabric)}
    named = gravest_first(screen)
    shown = named if len(named) <= _MOST_LINES else [one for one in named if id(one[1]) in firsts]
    for number, (host, one) in enumerate(shown[:_MOST_LINES]):
        place = tr("{} ({})", host, one.part) if one.part else host
        yield "\n" * (not number) + tr("{} {}: {}", tr(one.outcome.upper()), place, one.message)
    if more := len(named) - len(shown[:_MOST_LINES]):
        yield tr("{} more findings are in {}.", more, exclude.with_name("findings.csv"))
    for node in [one for one in screen.nodes if one.was not in (None, one.outcome)][:_MOST_LINES]:
        yield tr("{} went from {} to {}.", node.host, tr(str(node.was)), tr(node.outcome))
    if any(node.is_named for node in screen.having("fail")):
        yield tr("To leave the failed nodes out, add launcher.exclude={}", exclude)
