"""The screen's own procedure, on simulated fleets."""

import csv
import math

import pytest

from rig.pages import text_of, untranslated
from rig.simulated_fleet import SimulatedFleet, with_bad_nodes
from seatrial.backends.counters.record import Part
from seatrial.core.events import Interrupted
from seatrial.core.results import Result
from seatrial.report.page import write_page
from seatrial.stages.screen.findings import findings_of
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.screen.stage import after


def named(screen):
    return {
        int(node.host[1:]): (node.outcome, node.findings[0].check)
        for node in screen.nodes
        if node.findings
    }


def on_node(number, edit, when=lambda times: True):
    return lambda node, times, reading: edit(reading) if node == number and when(times) else reading


def with_device(**changes):
    def edit(burn):
        first, *others = burn.devices
        return burn.model_copy(update={"devices": [first.model_copy(update=changes), *others]})

    return edit


@pytest.mark.parametrize("rack_size", [None, 16])
def test_nodes_that_are_a_tenth_slow_in_one_device_fail_and_no_other(rack_size):
    fleet = SimulatedFleet(256, rack_size=rack_size)
    bad, screen = with_bad_nodes(fleet, share=0.04), fleet.screen()
    assert {node.host for node in screen.having("fail")} == bad
    assert (screen.having("suspect"), screen.fabric) == ([], [])
    assert screen.rounds <= 12
    assert [group.nodes for group in screen.groups] == [4, 16, 64, 256 - len(bad)]


def test_a_finding_has_its_device_serial_number_figure_and_limit():
    fleet = SimulatedFleet(8, variation=0)
    fleet.slow = {(2, "memory", 5): 0.8, (6, "link", 3): 0.5}
    nodes = fleet.screen().nodes
    (memory,), (link,) = nodes[2].findings, nodes[6].findings
    assert (memory.device, memory.serial, link.port, link.serial) == (
        *("GPU 5", "SN2-5"),
        *("rail 3", "SN6-3"),
    )
    assert (memory.figure, memory.limit) == pytest.approx((0.8 * 2900, 0.95 * 2900), rel=0.01)
    assert (link.figure, link.limit) == pytest.approx((22, 0.95 * 44), rel=0.01)


@pytest.mark.parametrize(("nodes", "bad"), [(3, [1]), (4, [0]), (8, [1, 2, 5]), (9, [0, 3, 4, 8])])
def test_bad_links_are_told_from_their_partners_in_a_small_fleet(nodes, bad):
    fleet = SimulatedFleet(nodes)
    fleet.slow = {(node, "link", 0): 0.7 for node in bad}
    assert named(fleet.screen()) == dict.fromkeys(bad, ("fail", "link"))


def test_a_cut_link_and_one_that_stalls_fail_alone():
    fleet = SimulatedFleet(12)
    fleet.cut, fleet.stalls = {3}, {7}
    screen = fleet.screen()
    assert named(screen) == dict.fromkeys([3, 7], ("fail", "link"))
    assert "stood still for up to 3.0 s" in screen.nodes[7].findings[0].message


def test_two_nodes_that_cannot_talk_do_not_pass():
    fleet = SimulatedFleet(2)
    fleet.cut = {1}
    assert named(fleet.screen()) == dict.fromkeys([0, 1], ("fail", "link"))


def test_a_bad_uplink_is_no_fault_of_its_nodes_and_hides_none_of_theirs():
    fleet = SimulatedFleet(40, rack_size=8)
    fleet.uplinks, fleet.slow = {2: 0.5}, {(17, "link", 1): 0.8}
    screen = fleet.screen()
    assert named(screen) == {17: ("fail", "link")}
    assert [(one.outcome, one.check, one.port) for one in screen.fabric] == [
        ("fail", "uplink", "rack2")
    ]
    assert screen.groups[-1].nodes == 32


@pytest.mark.parametrize("figure", ["matmul", "memory"])
def test_a_cluster_that_is_slow_throughout_fails_by_the_datasheet(figure):
    fleet = SimulatedFleet(6)
    fleet.own[figure] *= 0.3
    assert named(fleet.screen()) == dict.fromkeys(range(6), ("fail", figure))


@pytest.mark.parametrize(("rails", "share"), [([6], 0.5), ([6], 0.2), (range(8), 0.3)])
def test_a_rail_that_is_slow_everywhere_is_the_fabrics_fault(rails, share):
    fleet = SimulatedFleet(8)
    fleet.own["link"][:, rails] *= share
    screen = fleet.screen()
    assert (named(screen), screen.outcome, screen.fabric[0].port) == (
        {},
        "fail",
        f"rail {rails[0]}",
    )


@pytest.mark.parametrize(("share", "expected"), [(0.92, {}), (0.5, {4: ("suspect", "matmul")})])
def test_one_low_look_fails_nobody(share, expected):
    fleet = SimulatedFleet(8, variation=0)
    fleet.edit_burn = on_node(4, with_device(figures={"matmul": 660 * share}), lambda n: n == 1)
    assert named(fleet.screen()) == expected
    assert fleet.burns[1] == [0, 1, 4]


def test_a_fleet_that_slows_as_a_whole_does_not_confirm_a_doubt():
    def edit(node, times, burn):
        return with_device(figures={"matmul": 660 * (0.8 if times > 1 or node == 4 else 1)})(burn)

    fleet = SimulatedFleet(8, devices=1, variation=0)
    fleet.edit_burn = edit
    assert named(fleet.screen()) == {4: ("suspect", "matmul")}


def test_a_node_with_no_other_does_not_fail_against_its_own_first_look():
    def edit(node, times, burn):
        figures = {"matmul": 900 if times == 1 else 600}
        return with_device(figures=figures, alarms=("a blip",) * (times == 1))(burn)

    fleet = SimulatedFleet(1, devices=1)
    fleet.edit_burn = edit
    assert fleet.screen().outcome == "suspect"


def always(_):
    return True


def once(times):
    return times == 1


def hung(_):
    return Interrupted(cause="hung_rank", rank=2, message="Rank 2 hung.")


@pytest.mark.parametrize(
    ("edit", "when", "expected"),
    [
        (with_device(odd_products=1), once, ("fail", "arithmetic")),
        (with_device(digest="wrong"), once, ("fail", "bits")),
        (with_device(wrong_words=1), once, ("fail", "memory_pattern")),
        (with_device(alarms=("a thermal slowdown",)), always, ("fail", "alarm")),
        (with_device(other_use="a miner"), always, ("suspect", "busy")),
        (with_device(figures={"matmul": 660, "endurance": 0.7}), always, ("fail", "endurance")),
        (lambda burn: burn.model_copy(update={"loss": math.nan}), always, ("fail", "loss")),
        (lambda burn: burn.model_copy(update={"is_garbled": True}), once, ("fail", "garbled")),
        (with_device(other_use="a job", figures={"matmul": 300}), always, ("suspect", "matmul")),
        (hung, always, ("fail", "hung")),
        (hung, once, ("suspect", "hung")),
    ],
)
def test_what_a_burn_shows(edit, when, expected):
    fleet = SimulatedFleet(5)
    fleet.edit_burn = on_node(3, edit, when)
    assert named(fleet.screen()) == {3: expected}


def test_a_kernel_that_varies_on_every_device_is_said_to_be_unchecked():
    fleet = SimulatedFleet(4, devices=1)
    fleet.edit_burn = lambda node, _, burn: with_device(odd_products=9, digest=str(node))(burn)
    screen = fleet.screen()
    assert named(screen) == {}
    assert any("bits were not compared" in line for line in screen.unjudged)


def _port(**changes):
    sound = {"failures": {"link_downs": 2, "ecc": 0}, "errors": {"symbol_errors": 50}}
    sound |= {"capacity": {"rdma_gbit_per_s": 400}, "settings": {"firmware": "28.39"}}
    return Part(kind="port", name="mlx5_1/1", **sound | changes)


@pytest.mark.parametrize(
    ("port", "is_late", "expected"),
    [
        (_port(errors={"symbol_errors": 55}), True, None),
        (_port(errors={"symbol_errors": 500}), True, ("suspect", "symbol_errors")),
        (_port(failures={"link_downs": 3}), True, ("fail", "link_downs")),
        (_port(failures={"ecc": 1}), False, ("suspect", "ecc")),
        (_port(capacity={"rdma_gbit_per_s": 0}), False, ("fail", "rdma_gbit_per_s")),
        (_port(settings={"firmware": "28.36"}), False, ("suspect", "firmware")),
        (_port(faults=("a brake",)), True, ("fail", "fault")),
        (None, False, ("suspect", "port")),
    ],
)
def test_what_counters_show(port, is_late, expected):
    def edit(node, times, counters):
        own = port if node == 1 and not (is_late and times == 1) else _port()
        return counters.model_copy(update={"parts": [*counters.parts, *[own] * bool(own)]})

    fleet = SimulatedFleet(4)
    fleet.edit_counters = edit
    screen = fleet.screen()
    assert named(screen) == ({1: expected} if expected else {})
    assert all(one.port == "mlx5_1/1" for one in screen.nodes[1].findings)


def test_a_dead_node_and_one_that_lacks_a_device_are_findings_and_the_rest_go_on():
    fleet = SimulatedFleet(6)
    fleet.gone = {0: "It does not answer."}
    fleet.edit_counters = on_node(4, lambda counters: counters.model_copy(update={"devices": 7}))
    screen = fleet.screen()
    assert named(screen) == {0: ("fail", "dead"), 4: ("fail", "devices")}
    assert (fleet.burns[0], screen.groups[-1].nodes) == ([1, 2, 3, 5], 4)


def test_a_screen_of_some_nodes_holds_them_to_the_earlier_fleet_and_clears_no_other(tmp_path):
    fleet = SimulatedFleet(16)
    fleet.slow = {(node, "matmul", 0): 0.8 for node in (0, 1, 9)}
    first, few = fleet.screen(), SimulatedFleet(3)
    few.own["matmul"][1] *= 0.8
    second = after(first, few.screen(earlier=first), keeps_the_rest=True)
    assert named(second) == dict.fromkeys([1, 9], ("fail", "matmul"))
    found = findings_of(second, ScreenSpec(), tmp_path)
    assert found.files["screen/exclude"].read_text() == "n0001\nn0009\n"
    assert (found.measured["screen/nodes_repaired"], found.measured["screen/nodes_earlier"]) == (
        1,
        13,
    )


def with_ports(port_of):
    def edit(node, times, counters):
        port, unread = port_of(node, times), []
        if port is None:
            port, unread = _port(failures={}), ["a tool gave no answer"]
        return counters.model_copy(update={"parts": [*counters.parts, port], "unread": unread})

    return edit


def test_faulty_nodes_that_outnumber_their_partners_do_not_become_the_norm():
    def fleet_of(nodes):
        fleet, down = SimulatedFleet(nodes), _port(capacity={"rdma_gbit_per_s": 0})
        fleet.edit_counters = with_ports(lambda node, _: down if node < 3 else _port())
        return fleet

    second = fleet_of(5).screen(earlier=fleet_of(16).screen())
    assert named(second) == dict.fromkeys(range(3), ("fail", "rdma_gbit_per_s"))


@pytest.mark.parametrize(
    ("counts", "expected"), [([None, 2, 2, 2], {}), ([0, 9, 9, None], {1: ("fail", "link_downs")})]
)
def test_a_tool_that_fails_once_neither_hides_nor_makes_a_rise(counts, expected):
    def port_of(node, times):
        count = counts[times - 1] if node == 1 else 0
        return None if count is None else _port(failures={"link_downs": count})

    fleet = SimulatedFleet(4)
    fleet.edit_counters = with_ports(port_of)
    screen = fleet.screen()
    assert named(screen) == expected
    assert "Some counters were not read. a tool gave no answer" in screen.unjudged


def test_speed_is_judged_even_if_no_first_look_finished():
    fleet = SimulatedFleet(8)
    fleet.slow = {(3, "matmul", 0): 0.2}
    fleet.edit_burn = lambda node, times, burn: hung(burn) if times == 1 else burn
    assert [node.host for node in fleet.screen().having("fail")] == ["n0003"]


def test_a_node_that_garbles_only_across_racks_fails():
    class Garbling(SimulatedFleet):
        def _echo(self, *ends):
            is_garbled = 5 in ends and ends[0] // 4 != ends[1] // 4
            return super()._echo(*ends).model_copy(update={"is_garbled": is_garbled})

    screen = Garbling(16, rack_size=4).screen()
    assert named(screen) == {5: ("fail", "link")}
    assert "Data was changed on its way" in screen.fabric[0].message


def test_the_whole_cluster_is_held_to_its_smaller_groups():
    class Congested(SimulatedFleet):
        def _collect(self, group):
            (timing,) = (found := super()._collect(group)).timings
            slow = [timing.model_copy(update={"bus_gb_per_s": 20})]
            return found.model_copy(update={"timings": slow}) if len(group) > 16 else found

    (finding,) = Congested(32).screen().fabric
    assert (finding.check, finding.figure) == ("group", 20)


def test_the_cost_is_that_of_waiting_for_the_slowest_or_of_doing_without(tmp_path):
    fleet = SimulatedFleet(10, variation=0, noise=[1])
    fleet.slow, fleet.gone = {(1, "matmul", 0): 0.8, (2, "link", 0): 0.5}, {3: "It is gone."}
    found = findings_of(fleet.screen(), ScreenSpec(run_days=70, link_share=0.2), tmp_path)
    assert found.modelled == pytest.approx(
        {
            "screen/run_days": 70,
            "screen/slowdown_if_kept": 0.8 * 0.25 + 0.2 * 1,
            "screen/days_lost_if_kept": 28,
            "screen/nodes_that_would_stop_it": 1,
            "screen/days_lost_if_excluded": 30,
        }
    )


def test_the_page_is_in_both_languages_and_a_racks_name_stays_text(tmp_path):
    fleet = SimulatedFleet(70, rack_size=10)
    fleet.slow, fleet.uplinks, fleet.stalls = {(1, "matmul", 0): 0.8}, {3: 0.4}, {55}
    screen = fleet.screen()
    screen = after(SimulatedFleet(70).screen(), screen, keeps_the_rest=False)
    screen.nodes[0] = screen.nodes[0].model_copy(update={"rack": "=<script>1</script>"})
    found = findings_of(screen, ScreenSpec(), tmp_path)
    files = {name: file.name for name, file in found.files.items()}
    result = Result(status="ok", command="seatrial screen", metrics=found.metrics, files=files)
    page = write_page(result, tmp_path)
    assert (untranslated(page), "<script>" in page.read_text()) == ([], False)
    for words in ("Sea trial fail", "n0001 fail GPU 0, SN1-0 Low in", "The uplink of rack3"):
        assert words in text_of(page)
    with found.files["screen/nodes"].open() as file:
        assert next(csv.DictReader(file))["rack"].startswith("'=")
