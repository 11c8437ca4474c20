"""Reading a contract."""

import pytest

from rig.contracts import SPEED, STEADY
from rig.manual import REPOSITORY
from seatrial.core.errors import BadInput
from seatrial.stages.acceptance.contract import parse_contract, read_contract
from seatrial.stages.acceptance.metrics import METRICS

BANDWIDTH = "doctor/all_reduce_gb_per_s"
CLEAN = f"""\
cluster: 临港二号机房，一期工程验收
devices: 256
workloads:
  ours: [model=llama_1b, train.seq_len=4096]
clauses:
  - {{workload: dense_8b, metric: {SPEED}, at_least: 3000}}
  - {{workload: ours, metric: {SPEED}, at_least: 0.93, of: a100/megatron.log}}
  - {{workload: dense_8b, metric: {STEADY}, at_least: 0.98, hours: 72}}
  - {{metric: {BANDWIDTH}, at_least: 150}}
"""


def read(text):
    return parse_contract(text if isinstance(text, bytes) else text.encode(), "c.yaml")


def clause(**keys):
    return read("clauses:\n  -\n" + "".join(f"    {k}: {v}\n" for k, v in keys.items())).clauses[0]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("gbk"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("at_least", "At Least").replace("clauses", "Clauses").encode(),
    ],
)
def test_a_contract_reads_the_same_however_it_was_saved(saved):
    clean, found = read(CLEAN), read(saved)
    assert (found.cluster, found.devices, found.clauses) == (clean.cluster, 256, clean.clauses)
    assert [one.limit for one in found.clauses] == [3000, 0.93, 0.98, 150]


@pytest.mark.parametrize(
    ("metric", "typed", "limit"),
    [
        (SPEED, "3,000 tokens/s", 3000),
        (SPEED, "3k", 3000),
        (SPEED, "0100", 100),
        (SPEED, "1e4", 10_000),
        (STEADY, "98%", 0.98),
        (STEADY, "９８％", 0.98),
        (STEADY, "0,98", 0.98),
        (BANDWIDTH, "400 Gbit/s", 50),
        (BANDWIDTH, "150GB/s", 150),
        ("stability/recovery_seconds", "15 min", 900),
        ("energy/watts", "2 kW", 2000),
    ],
)
def test_a_limit_is_read_in_the_metrics_own_unit(metric, typed, limit):
    assert clause(metric=metric, at_least=typed, **{"from": "x"}).limit == limit


def test_a_share_of_a_reference_is_95_percent_unless_it_is_given():
    found = clause(workload="dense_8b", metric=SPEED, of="Published")
    assert (found.bound, found.limit, found.of) == ("at_least", 0.95, "published")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SPEED, "train/sustained_token_per_s_per_devise", f"line 6: .* Did you mean {SPEED}"),
        (STEADY, "steady_goodput", f"Did you mean {STEADY}"),
        (STEADY, "plan/mfu", "Did you mean train/mfu"),
        (BANDWIDTH, "doctor/allreduce_gbps", f"Did you mean {BANDWIDTH}"),
        ("150", "150 Gb/s", "Did you mean GB/s or Gbit/s"),
        ("150", "150, unit: GB/sec", "Did you mean GB/s"),
        ("3000", "3000 tokns/s", "Did you mean tokens/s"),
        ("3000", "3000 GB/s", "GB/s is no unit of train/"),
        ("3000", "3,000", "a comma ends a value"),
        ("3000", "10⁴", "Give a number"),
        ("3000", "3.000", "may or may not part thousands"),
        ("devices: ", "devices：", "line 2: Put a plain colon"),
        ("  ours", "\tours", "line 4 is not YAML"),
        ("3000", ".nan", "Give a number"),
        ("3000", "-1", "is below 0"),
        ("3000", "3000, at_most: 9000", "either at_least or at_most"),
        ("3000", "3000, at_least: 1", "at_least is given twice"),
        ("0.98", "98", "Did you mean 98%"),
        ("0.93", "93", "Did you mean 93%"),
        ("hours: 72", "hours: 0", "a time above 0"),
        ("hours: 72", "days: 3", "Did you mean hours"),
        ("150", "150, hours: 1", "not measured over a time"),
        ("at_least: 3000", "minimum: 3000", "Did you mean at_least"),
        ("workload: ours, ", "workload: our, ", "Did you mean ours"),
        ("workload: ours, ", "", "clause 2 does not say what to run"),
        ("devices: 256", "devices: 256 H100", "their kind as device"),
        ("devices: 256", "device: h1000", "Did you mean h100"),
        ("devices: 256", "format: 2", "Upgrade"),
        ("[model=llama_1b, train.seq_len=4096]", "{model: x}", "a list of overrides"),
        (CLEAN, "", "it is empty"),
        (CLEAN, "clauses: []", "1 to 200 clauses"),
        (CLEAN, "[" * 5000, "cannot be read"),
        (CLEAN, "#" * 2**18 + "\n", "over 256 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_what_could_be_misread_is_refused_with_its_fix(old, new, message):
    with pytest.raises(BadInput, match=message):
        read(CLEAN.replace(old, new, 1))


def test_goodput_takes_the_first_workload_that_is_trained():
    text = CLEAN.replace(f"workload: dense_8b, metric: {STEADY}", f"metric: {STEADY}")
    assert read(text).clauses[2].workload == "dense_8b"


def test_the_examples_are_contracts_and_the_manual_has_every_metric():
    assert all(read_contract(file).clauses for file in REPOSITORY.glob("contracts/*.yaml"))
    manual = (REPOSITORY / "docs/contracts.md").read_text("utf-8")
    own_parts = {name.rpartition("/")[2] for name in METRICS if not name.startswith("doctor/")}
    assert [part for part in own_parts if part not in manual] == []
