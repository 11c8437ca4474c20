"""A seeded fleet of H100 nodes for the screen's own procedure to run on."""

import numpy as np

from seatrial.backends.counters.record import Counters, Part
from seatrial.core.events import Interrupted
from seatrial.stages.screen.procedure import Brief, screen_fleet
from seatrial.stages.screen.readings import Burn, Collectives, DeviceBurn, Echoes, Timing, Window
from seatrial.stages.screen.spec import ScreenSpec

H100 = "NVIDIA H100 80GB HBM3"
USUAL = {"matmul": 660, "memory": 2900, "to_device": 52, "link": 44}


class SimulatedFleet:
    """`slow` has a share for each of some (node, figure, slot), and `uplinks` for some racks.

    Each device has a lasting `variation`, and each of a measurement's `windows` a factor drawn
    from `noise`. As in the probes, a burn takes their median and a pair their mean.
    """

    def __init__(self, nodes, seed=0, devices=8, variation=0.01, noise=None, rack_size=None):
        self.nodes, self.devices, self.rack_size = nodes, devices, rack_size
        self.lots = lots = np.random.default_rng(seed)
        self.noise = lots.normal(1, 0.005, 1000) if noise is None else np.asarray(noise)
        self.own = {
            name: usual * lots.normal(1, variation, (nodes, devices))
            for name, usual in USUAL.items()
        }
        self.slow, self.uplinks, self.gone, self.burns = {}, {}, {}, []
        self.cut, self.stalls = set(), set()
        self.edit_burn = self.edit_counters = lambda node, times, reading: reading
        self._times, self.windows = {}, 1

    def screen(self, earlier=None, **settings):
        def rack(host):
            return f"rack{int(host[1:]) // self.rack_size}" if self.rack_size else ""

        spec, name = ScreenSpec(**settings), lambda node, _: f"n{node:04d}"
        return screen_fleet(
            self, Brief(spec, self.nodes, "bf16", False, name, rack, earlier=earlier)
        )

    def lost(self):
        return self.gone

    def settle(self, counters, devices):
        return devices

    def counters(self, nodes):
        return [self.edit_counters(n, self._count("counters", n), self._counters(n)) for n in nodes]

    def burn(self, nodes, seconds, label):
        self.burns.append(list(nodes))
        return [self.edit_burn(n, self._count("burn", n), self._burn(n, seconds)) for n in nodes]

    def echo(self, pairs, seconds, label):
        ends = [node for pair in pairs for node in pair]
        assert len(set(ends)) == len(ends), "a node is in two pairs at once"
        return [self._echo(*pair) for pair in pairs]

    def collect(self, groups, seconds, label):
        return [self._collect(group) for group in groups]

    def _count(self, *key):
        self._times[key] = self._times.get(key, 0) + 1
        return self._times[key]

    def _true(self, node, name):
        shares = [self.slow.get((node, name, slot), 1) for slot in range(self.devices)]
        return self.own[name][node] * shares

    def _measured(self, rates, summary=np.median):
        factors = self.lots.choice(self.noise, (self.windows, len(rates)))
        return (rates * summary(factors, axis=0)).tolist()

    def _counters(self, node):
        buses = [f"0000:{slot:02x}:00.0" for slot in range(self.devices)]
        parts = [
            Part(kind="device", name=f"GPU {slot}", serial=f"SN{node}-{slot}", bus_id=bus)
            for slot, bus in enumerate(buses)
        ]
        parts += [Part(kind="port", name="mlx5_0/1", capacity={"rdma_gbit_per_s": 400})]
        return Counters(host="", device=H100, devices=self.devices, bus_ids=buses, parts=parts)

    def _burn(self, node, seconds):
        rates = {name: self._measured(self._true(node, name)) for name in USUAL if name != "link"}
        devices = []
        for slot in range(self.devices):
            figures = {name: own[slot] for name, own in rates.items()}
            windows = [Window(seconds=x, tflops=figures["matmul"], watts=690) for x in (1, seconds)]
            devices.append(DeviceBurn(slot=slot, figures=figures, windows=windows, digest="right"))
        training = 400 * self._measured(self._true(node, "matmul").min(keepdims=True))[0]
        return Burn(devices=devices, figures={"training": training}, loss=5.0)

    def _echo(self, *ends):
        if not self.cut.isdisjoint(ends):
            return Interrupted(cause="link", message="A link has failed.")
        rates = np.minimum(*(self._true(node, "link") for node in ends))
        racks = {node // (self.rack_size or self.nodes) for node in ends}
        rates *= min(self.uplinks.get(rack, 1) for rack in racks) if len(racks) > 1 else 1
        stall = 3.0 * (not self.stalls.isdisjoint(ends))
        return Echoes(gb_per_s=self._measured(rates, np.mean), stall_seconds=stall)

    def _collect(self, group):
        rate = self.devices * min(self._true(node, "link").min() for node in group)
        times = {"seconds": 0.01, "tail_seconds": 0.012, "calls": 100}
        timing = Timing(kind="all_reduce", size_bytes=2**29, bus_gb_per_s=rate, **times)
        return Collectives(timings=[timing])


def with_bad_nodes(fleet, share=0.02, slowdown=0.1):
    """Each has one device that is slow in one figure. Returns their hosts."""
    bad = fleet.lots.choice(fleet.nodes, round(share * fleet.nodes), replace=False).tolist()
    for number, node in enumerate(bad):
        name = ("matmul", "link", "memory", "link")[number % 4]
        fleet.slow[node, name, int(fleet.lots.integers(fleet.devices))] = 1 - slowdown
    return {f"n{node:04d}" for node in bad}
