"""What an acceptance saw beside its clauses, and what it did not show."""

from collections.abc import Iterator, Mapping, Sequence

from seatrial.core.messages import ngettext, tr
from seatrial.stages.acceptance.causes import named_by
from seatrial.stages.acceptance.contract import Contract
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.hosts import some_of
from seatrial.stages.acceptance.metrics import NUMERICS
from seatrial.stages.acceptance.record import Agenda, Host, Inventory, Judged
from seatrial.stages.verdict.reliability import RULE_OF_THREE, span_of

_OF_THE_SITE = ("backend", "launcher", "home", "out", "experiment", "accept.", "report.")
_TOLD = ("straggler", "device_alarm", "failed_checkpoint", "damaged_checkpoint")


def remarks(
    clauses: Sequence[Judged], runs: Sequence[Evidence], inventory: Inventory | None
) -> list[str]:
    """Faults of the cluster that no clause has reported."""
    said = " ".join(clause.cause + clause.detail for clause in clauses)
    found = [text for one in runs for text in _faults_in(one, said)]
    if inventory and (changed := inventory.changed):
        named = some_of(changed)
        found.insert(
            0,
            tr(
                "These nodes joined or were repaired after a stop: {}. Training that had "
                "ended was not repeated.",
                named,
            ),
        )
    return [text for text in dict.fromkeys(found) if text and text not in said]


def _faults_in(evidence: Evidence, said: str) -> Iterator[str]:
    screen, readings, history = evidence.screen, evidence.readings, evidence.history
    if screen and any(x.message not in said for node in screen.nodes for x in node.findings[:1]):
        yield named_by(screen, with_suspects=True)
    elif screen:
        yield from (finding.message for finding in screen.fabric[:2])
    yield from evidence.diagnosis[1][:2]
    unwell = [x for x in readings.devices if x.health.troubles] if readings else []
    yield from (tr("{}: {}.", one.host, one.health.troubles[0]) for one in unwell[:2])
    if not history or evidence.receipts:
        return
    yield from {x.alarm: x.message for x in reversed(history.alarms) if x.alarm in _TOLD}.values()
    if count := len(history.time.outages):
        yield ngettext(
            "The run {} had {} unplanned restart.",
            "The run {} had {} unplanned restarts.",
            *(count, evidence.run.folder.name, count),
        )


def not_shown(
    contract: Contract,
    agenda: Agenda,
    clauses: Sequence[Judged],
    runs: Mapping[str, Evidence],
    hosts: Sequence[Host],
) -> Iterator[str]:
    """`runs` are the cluster's own, by name."""
    if given := [str(clause.number) for clause in contract.clauses if clause.given]:
        yield ngettext(
            "Clause {} rests on an earlier run or a log. Nothing ties that to this cluster.",
            "Clauses {} rest on earlier runs or logs. Nothing ties those to this cluster.",
            *(len(given), ", ".join(given)),
        )
    if fewer := [str(x.number) for x in clauses if x.devices and x.devices < agenda.devices]:
        yield ngettext(
            "Clause {} covers only some of the devices.",
            "Clauses {} cover only some of the devices.",
            *(len(fewer), ", ".join(fewer)),
        )
    if subjects := [*_without_a_clause(contract)]:
        yield tr("No clause is about {}.", tr(", ").join(subjects))
    yield from _of_rare_failures([*runs.values()])
    for clause in (one for one in clauses if one.run in runs):
        run = runs[clause.run].run
        workload = run.result.environment.get("workload", "")
        if clause.metric == NUMERICS and workload:
            yield tr(
                "Arithmetic was checked with the small model {}, on {:,} of the devices.",
                *(workload, run.devices or 1),
            )
        elif clause.metric.startswith("train/") and workload.endswith("_tiny"):
            yield tr("The speed of the twin {} says nothing of a large model's.", workload)
        elif clause.metric.startswith("eval/") and run.result.is_demo_exam:
            yield tr("The exam was the demo's, which says nothing of a real one.")
        if clause.metric.startswith("eval/") and "exam_served" in run.result.environment:
            yield tr("A server answered the exam, and nothing shows its weights or its devices.")
    yield from (why for one in runs.values() if one.screen for why in one.screen.unjudged)
    if not any(host.serials for host in hosts):
        yield tr("No serial number was read, so nothing ties these figures to particular parts.")


def _without_a_clause(contract: Contract) -> Iterator[str]:
    metrics = [clause.metric for clause in contract.clauses]
    soaked = [clause.metric for clause in contract.clauses if clause.hours]
    is_covered = {
        tr("training speed"): any(x.name.startswith("train/") and x.is_timed for x in metrics),
        tr("arithmetic"): any(metric.name == NUMERICS for metric in metrics),
        tr("each node and link"): any(metric.kind == "screen" for metric in metrics),
        tr("hours of steady training"): any(metric.kind == "train" for metric in soaked),
        tr("recovery from faults"): any(metric.kind == "drill" for metric in metrics),
    }
    return (subject for subject, has_one in is_covered.items() if not has_one)


def _of_rare_failures(runs: Sequence[Evidence]) -> Iterator[str]:
    plain = [one.run for one in runs if not (one.receipts or one.run.is_emulated)]
    longest = max(
        (run.metrics for run in plain),
        key=lambda metrics: metrics.get("stability/steady_seconds", 0),
        default={},
    )
    hours = longest.get("stability/steady_seconds", 0) / 3600
    if hours > 0 and not longest.get("stability/interruptions"):
        yield tr(
            "No failure in {} shows only that failures average over {} apart (95%).",
            *(span_of(hours), span_of(hours / RULE_OF_THREE)),
        )


def bearing_overrides(agenda: Agenda) -> list[str]:
    """Where the cluster is bears on no figure, but what its collectives are told does."""
    return [
        one
        for one in agenda.overrides
        if one.lstrip("+~").startswith("launcher.env")
        or not one.lstrip("+~").startswith(_OF_THE_SITE)
    ]
