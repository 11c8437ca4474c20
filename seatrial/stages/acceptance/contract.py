"""A contract's file, read strictly: whatever could be misread is refused, with its line."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path

import yaml

from seatrial.backends.profiles import shipped_name, shipped_profiles
from seatrial.core.errors import BadInput, first_line, suggest
from seatrial.core.messages import tr
from seatrial.core.text import DAMAGE, NotText, decoded
from seatrial.files.numbers import parse_number
from seatrial.stages.acceptance.metrics import NUMERICS, UNITS, Metric, metric_named
from seatrial.stages.acceptance.record import Bound
from seatrial.stages.train.metrics import PER_DEVICE

PUBLISHED = "published"
DEFAULT_SHARE = 0.95
"""Of a reference's speed, as NVIDIA's dgxc-benchmarking asks."""
MOST_KIB, MOST_CLAUSES, MOST_HOURS, _MOST_DEVICES = 256, 200, 24 * 90, 2**20
_MOST_SHARE, _MOST_TEXT, _MOST_OVERRIDES = 10, 1000, 200

_TEXTS = ("format", "cluster", "buyer", "vendor", "device", "devices")
_TOP = (*_TEXTS, "settings", "workloads", "clauses")
_OF_A_CLAUSE = (
    *("metric", "workload", "at_least", "at_most", "unit"),
    *("of", "from", "hours", "minutes", "devices"),
)
_MEANT = {
    **dict.fromkeys(("min", "minimum", "least"), "at_least"),
    **dict.fromkeys(("max", "maximum", "most"), "at_most"),
    **dict.fromkeys(("run", "log", "evidence"), "from"),
    **dict.fromkeys(("baseline", "reference"), "of"),
    **dict.fromkeys(("duration", "days", "time"), "hours"),
}
_BOUNDS: tuple[Bound, ...] = ("at_least", "at_most")
_HOURS = {"h": 1, "hour": 1, "hours": 1, "min": 1 / 60, "s": 1 / 3600, "d": 24, "days": 24}
_QUANTITY = re.compile(r"([+-]?[\d.,][\d.,_ ]*(?:[eE][+-]?\d+)?(?:[kK万](?!\S))?)\s*(.*)", re.S)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*[kK万]?")
_WIDE_COLON = re.compile(r"^[ \t{-]*[A-Za-z_]+[ \t]*：", re.MULTILINE)
_NAME = re.compile(r"[^\W_][\w.-]{0,63}")


@dataclass(frozen=True)
class Clause:
    number: int
    metric: Metric
    bound: Bound
    limit: float
    """In the metric's unit, or with `of`, a share of the reference's figure."""
    workload: str | None = None
    of: str | None = None
    given: str | None = None
    """Its `from`: the run or the log that meets it."""
    hours: float | None = None
    devices: int | None = None


@dataclass(frozen=True)
class Contract:
    content: bytes
    cluster: str
    clauses: tuple[Clause, ...]
    workloads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    settings: tuple[str, ...] = ()
    """Overrides for every run, such as the screen's limits."""
    buyer: str = ""
    vendor: str = ""
    device: str | None = None
    """A shipped profile."""
    devices: int | None = None


def standard_workloads() -> list[str]:
    folder = Path(str(resources.files("seatrial.conf"))) / "workload"
    return sorted(file.stem for file in folder.glob("*.yaml"))


def read_contract(file: Path) -> Contract:
    try:
        if not file.is_file():
            raise BadInput("{} is no file. Give a contract, or none for a default.", file)
        with file.open("rb") as stream:
            content = stream.read(MOST_KIB * 1024 + 1)
    except OSError as error:
        raise BadInput("{} cannot be read: {}", file, error.strerror) from None
    return parse_contract(content, str(file))


def parse_contract(content: bytes, name: str) -> Contract:
    try:
        if len(content) > MOST_KIB * 1024:
            raise BadInput("it is over {} KiB. Give the contract's YAML.", MOST_KIB)
        if DAMAGE in (text := decoded(content).replace("\xa0", " ")):
            raise BadInput("it is damaged. Save it again as UTF-8.")
        if wide := _WIDE_COLON.search(text):
            line = text.count("\n", 0, wide.end()) + 1
            raise BadInput("line {}: {}", line, tr("Put a plain colon and a space after each key."))
        # Every value stays text, so that YAML makes no 010 an 8, and no `no` a truth value.
        if not (root := yaml.compose(text, yaml.BaseLoader)):
            raise BadInput("it is empty. `seatrial accept --dry-run` writes one to start from.")
        return _contract(root, content)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(
            "{}: line {} is not YAML: {}. Indent with spaces, and check its colons and brackets.",
            *(name, line, error.problem),
        ) from None
    except (NotText, RecursionError, yaml.YAMLError) as error:
        raise BadInput("{} cannot be read: {}", name, first_line(error)) from None
    except BadInput as error:
        raise BadInput("{}: {}", name, error) from None


def _contract(root: yaml.Node, content: bytes) -> Contract:
    entries = _entries(root, _TOP)
    texts = {key: _text(node) for key, node in entries.items() if key in _TEXTS}
    if texts.get("format", "1") != "1":
        raise BadInput("it has format {}, and this seatrial reads 1. Upgrade it.", texts["format"])
    if (device := texts.get("device")) and not shipped_name(device):
        hint = suggest(device, shipped_profiles())
        raise BadInput("device: {} is not known. {} Or leave it out.", device, hint)
    workloads = dict(_workloads(entries.get("workloads")))
    listed = entries.get("clauses")
    if not isinstance(listed, yaml.SequenceNode) or not 0 < len(listed.value) <= MOST_CLAUSES:
        raise BadInput("give a list of 1 to {} clauses, each after a dash.", MOST_CLAUSES)
    clauses = [_clause(number, node, workloads) for number, node in enumerate(listed.value, 1)]
    return Contract(
        content=content,
        cluster=texts.get("cluster") or tr("an unnamed cluster"),
        clauses=tuple(_with_workloads(clauses)),
        workloads=workloads,
        settings=_overrides("settings", entries["settings"]) if "settings" in entries else (),
        buyer=texts.get("buyer", ""),
        vendor=texts.get("vendor", ""),
        device=shipped_name(device) if device else None,
        devices=_devices(texts.get("devices")),
    )


def _workloads(node: yaml.Node | None) -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, listed in _entries(node).items() if node and node.value else ():
        with _at(listed):
            if not _NAME.fullmatch(name):
                raise BadInput("name the workload {} with letters, digits and _.", name)
        yield name, _overrides(name, listed)


def _overrides(name: str, node: yaml.Node) -> tuple[str, ...]:
    is_list = isinstance(node, yaml.SequenceNode) and len(node.value) <= _MOST_OVERRIDES
    with _at(node):
        if not (is_list and all(isinstance(one, yaml.ScalarNode) for one in node.value)):
            raise BadInput("give {} a list of overrides, such as [model=llama_1b].", name)
    return tuple(map(_text, node.value))


def _clause(number: int, node: yaml.Node, workloads: Mapping[str, object]) -> Clause:
    texts = {key: _text(value) for key, value in _entries(node, _OF_A_CLAUSE).items()}
    with _at(node):
        if empty := [key for key, text in texts.items() if not text]:
            raise BadInput("{} is empty. Give it a value, or leave it out.", empty[0])
        if "metric" not in texts:
            raise BadInput("the clause has no metric. Add one, such as {}.", PER_DEVICE)
        metric, workload, of = metric_named(texts["metric"]), texts.get("workload"), texts.get("of")
        if workload and workload not in (known := {*workloads, *standard_workloads()}):
            raise BadInput("workload: {} is not known. {}", workload, suggest(workload, known))
        if workload and not metric.needs_workload:
            raise BadInput("{} is of no workload. Drop workload.", metric.name)
        bound, limit = _limit(metric, texts)
        of = PUBLISHED if of and of.lower() == PUBLISHED else of
        if of == PUBLISHED and metric.name != PER_DEVICE:
            raise BadInput("only {} has published baselines. Give a run or a log.", PER_DEVICE)
        if metric.name == NUMERICS and (bound, limit) != ("at_most", 0):
            raise BadInput("{} takes only at_most: 0.", NUMERICS)
        hours, devices = _hours(metric, texts), _devices(texts.get("devices"))
    return Clause(number, metric, bound, limit, workload, of, texts.get("from"), hours, devices)


def _with_workloads(clauses: list[Clause]) -> Iterator[Clause]:
    """Goodput and recovery are the cluster's, so they take the first workload that is trained."""
    trained = (x for x in clauses if x.metric.kind != "exam" and x.metric.name != NUMERICS)
    first = next((clause.workload for clause in trained if clause.workload), None)
    for clause in clauses:
        if clause.workload or clause.given or not clause.metric.needs_workload:
            yield clause
        elif first and clause.metric.name.startswith(("stability/", "drill/")):
            yield replace(clause, workload=first)
        else:
            raise BadInput(
                "clause {} does not say what to run. Add a workload, such as {}, or a run after "
                "from.",
                clause.number,
                "dense_8b_tiny" if clause.metric.name == NUMERICS else "dense_8b",
            )


def _limit(metric: Metric, texts: Mapping[str, str]) -> tuple[Bound, float]:
    bounds, is_share = [bound for bound in _BOUNDS if bound in texts], "of" in texts
    if is_share and (metric.is_count or not metric.unit) and metric.name != "train/val_loss":
        raise BadInput("{} is a count, and cannot be a share of another. Drop of.", metric.name)
    if not bounds and is_share and metric.unit in ("tokens/s", "pictures/s", "GB/s", "TFLOP/s"):
        return "at_least", DEFAULT_SHARE
    if len(bounds) != 1:
        raise BadInput("give the clause either at_least or at_most.")
    typed, unit = texts[bound := bounds[0]], "%" if is_share else metric.unit
    number, own = _quantity(typed, bound)
    if unit in ("tokens/s", "pictures/s") and re.match(
        r"[1-9]\d{0,2}\.\d{3}(?![\d.eEkK万])", typed
    ):
        raise BadInput("the point in {} may or may not part thousands. Leave it out.", typed)
    if own and texts.get("unit", own) != own:
        raise BadInput("{} has the unit {}, and unit says {}. Keep one.", typed, own, texts["unit"])
    own = own or texts.get("unit", "")
    limit = float(f"{number * _factor(own, UNITS[unit], metric.name):.12g}")
    # More ranks may each go faster than a few, and a buyer may ask for more than a reference has.
    most = _MOST_SHARE if is_share else 2 if metric.kind == "speedup" else 1
    if unit == "%" and limit > most:
        hint = tr("Write a share, such as 0.95 or 95%.")
        hint = tr("Did you mean {}?", f"{number:g}%") if not own and number <= 100 else hint
        raise BadInput("{}: {} is more than {} can be. {}", bound, typed, metric.name, hint)
    if limit < 0:
        raise BadInput("{}: {} is below 0, which {} never is.", bound, typed, metric.name)
    return bound, limit


def _factor(unit: str, units: Mapping[str, float], what: str) -> float:
    """Letter case counts: a Gb is an eighth of a GB."""
    if not unit or unit in units:
        return units.get(unit, 1)
    if not units:
        raise BadInput("{} has no unit. Drop {}.", what, unit)
    hint = suggest(unit, units)
    if "GB/s" in units and unit.lower().startswith("gb"):
        hint = tr("Did you mean {}?", tr(" or ").join(["GB/s", "Gbit/s"]))
    raise BadInput("{} is no unit of {}. {}", unit, what, hint)


def _quantity(typed: str, key: str) -> tuple[float, str]:
    """A number, and the unit after it."""
    found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", typed))
    if not found or any(unicodedata.category(char) == "No" for char in typed):  # 10⁴ is not 104
        raise BadInput("{} is {!r}. Give a number.", key, typed)
    digits = found[1].strip()
    number = parse_number(digits, key, "." if _THOUSANDS.fullmatch(digits) else None)
    if not abs(number) < 1e18:
        raise BadInput("{} is {!r}. Give a number.", key, typed)
    return number, found[2].strip()


def _hours(metric: Metric, texts: Mapping[str, str]) -> float | None:
    if not (keys := [key for key in ("hours", "minutes") if key in texts]):
        return None
    if keys[1:]:
        raise BadInput("give the clause either hours or minutes.")
    if metric.kind not in ("train", "screen") or metric.name == NUMERICS:
        raise BadInput("{} is not measured over a time. Drop {}.", metric.name, keys[0])
    number, unit = _quantity(texts[keys[0]], keys[0])
    hours = number * _factor(unit or {"hours": "h", "minutes": "min"}[keys[0]], _HOURS, keys[0])
    most = 7 * 24 if metric.kind == "screen" else MOST_HOURS
    if not 0 < hours <= most:
        raise BadInput("give a time above 0, and of at most {:,} hours.", most)
    return hours


def _devices(typed: str | None) -> int | None:
    if typed is None:
        return None
    number, unit = _quantity(typed, "devices")
    if unit or not (number.is_integer() and 0 < number <= _MOST_DEVICES):
        raise BadInput("devices is {!r}. Give their number, and their kind as device.", typed)
    return round(number)


def _entries(node: yaml.Node, known: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
    with _at(node):
        if not isinstance(node, yaml.MappingNode):
            raise BadInput("write KEY: VALUE, with a plain colon and a space after it.")
    entries: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = re.sub(r"[ -]", "_", _text(key).lower()) if known else _text(key)
        with _at(key):
            if name in entries:
                raise BadInput("{} is given twice. Keep one.", name)
            if known and name not in known:
                raise BadInput("{} is no key here. {}", key.value, _hint(name, known))
        entries[name] = value
    return entries


def _hint(name: str, known: tuple[str, ...]) -> str:
    if name[:1].isdigit():
        return tr("Between braces, a comma ends a value. Write 3000, and not 3,000.")
    if ":" in unicodedata.normalize("NFKC", name):
        return tr("Put a plain colon and a space after each key.")
    return suggest(_MEANT.get(name, name), known)


def _text(node: yaml.Node) -> str:
    with _at(node):
        if not isinstance(node, yaml.ScalarNode) or len(node.value) > _MOST_TEXT:
            raise BadInput("give one value here, of at most {:,} characters.", _MOST_TEXT)
        text = " ".join(node.value.strip().splitlines())
        if any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
            raise BadInput("a value holds a control character. Remove it.")
    return text


@contextmanager
def _at(node: yaml.Node) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput("line {}: {}", node.start_mark.line + 1, error) from None
