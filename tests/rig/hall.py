"""A hall of nodes in network namespaces around one switch, with real faults to plant in them."""

import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from rig.hosts import ip, namespace, processes_in, write_shell

# What a screen must name each by.
CHECKS = {
    "throttled": {"link"},
    "lossy": {"link"},
    "flapping": {"link_downs"},
    "starved": {"matmul"},
    "slows": {"matmul", "endurance"},
    "miscomputes": {"arithmetic"},
    "dead": {"dead"},
    "hung": {"dead", "hung"},
    "stuck": {"hung"},
}
# Classic BPF: draw a random number, and drop the packet if it is in the lowest twentieth.
_DROP_SOME = f"4,32 0 0 {0xFFFFF038},37 1 0 {2**32 // 20},6 0 0 2,6 0 0 0"

_ON_EACH_NODE = """
import os, time, psutil

psutil.cpu_count = lambda logical=True: 1  # so that two nodes can share two cores

def plant():
    if os.environ.get("RANK") or (fault := os.environ["FAULT"]) not in ("miscomputes", "stuck"):
        return
    import torch

    class Faulty(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if function.__name__ == "linear":
                self.calls += 1
                if self.calls % 20 == 0 and fault == "stuck":
                    time.sleep(3600)
                if self.calls % 20 == 10:  # the shortest burn has only 13 products
                    result.detach().view(torch.int32).view(-1)[7] ^= 1
            return result

    Faulty().__enter__()

os.register_at_fork(after_in_child=plant)
"""


class Hall:
    def __init__(self, switch, spaces, folder):
        self._switch, self._spaces, self._folder = switch, spaces, folder
        self._faults, self.closed, self.threads = {}, threading.Event(), []
        (folder / "sitecustomize.py").write_text(_ON_EACH_NODE)
        ip("-n", switch, "link", "add", "name", "hub", "up", "type", "bridge")
        for n, space in spaces.items():
            port = ("peer", "name", f"port{n}", "netns", switch)
            ip("-n", space, "link", "add", "name", "wire", "type", "veth", *port)
            ip("-n", switch, "link", "set", f"port{n}", "master", "hub", "up")
            ip("-n", space, "address", "add", f"192.0.2.{n}/24", "dev", "wire")
            ip("-n", space, "link", "set", "wire", "up")
            self.limit(n, 1000)

    def overrides(self):
        def first(n):
            fault = self._faults.get(n, "")
            own = f'export PYTHONPATH={self._folder}:"$PYTHONPATH" FAULT={fault} OMP_NUM_THREADS=1'
            return "exit 255" if fault == "dead" else own

        hosts = {f"192.0.2.{n}": space for n, space in self._spaces.items()}
        shell = write_shell(self._folder / "ssh", hosts, first)
        named = f"launcher.hosts=hall-[1-{len(hosts)}]"
        return ["launcher=torchrun", named, f"launcher.shell={shell}"]

    def limit(self, n, megabits):
        rate = ("rate", f"{megabits}mbit", "burst", "256k", "latency", "50ms")
        self._tc(self._spaces[n], "qdisc", "replace", "dev", "wire", "root", "tbf", *rate)

    def plant(self, n, fault, minute=60):
        """`minute` is how long it takes to flap again, or to slow down."""
        self._faults[n] = fault
        if fault == "throttled":
            self.limit(n, 250)
        elif fault == "lossy":
            self._tc(self._switch, "qdisc", "add", "dev", f"port{n}", "clsact")
            rule = ("ingress", "bpf", "da", "bytecode", _DROP_SOME)
            self._tc(self._switch, "filter", "add", "dev", f"port{n}", *rule)
        elif fault == "flapping":
            self._keep(lambda: self._flap(n, minute))
        elif fault in ("starved", "slows"):
            self._keep(lambda: self._starve(n, minute * (fault == "slows")))
        elif fault == "hung":
            self._keep(lambda: self._freeze(n))

    def _tc(self, space, *arguments):
        subprocess.run(["tc", "-n", space, *arguments], check=True)

    def _keep(self, action):
        def again():
            while not self.closed.is_set():
                action()

        self.threads.append(threading.Thread(target=again))
        self.threads[-1].start()

    def _flap(self, n, seconds):
        for state, pause in (("down", seconds - 2), ("up", 2)):
            self.closed.wait(pause)
            ip("-n", self._switch, "link", "set", f"port{n}", state)

    def _ranks(self, n, older_than):
        """A rank is the one process of a node that has its events' file open."""
        ranks = []
        for pid in processes_in(self._spaces[n]):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                is_rank = any(file.path.endswith(".jsonl") for file in process.open_files())
                if is_rank and sum(process.cpu_times()[:2]) >= older_than:
                    ranks.append(pid)
        return ranks

    def _starve(self, n, after):
        """Its ranks get 40% of their time."""
        ranks = self._ranks(n, after)
        for _ in range(10):
            for number, pause in ((signal.SIGSTOP, 0.03), (signal.SIGCONT, 0.02)):
                _signal(ranks, number)
                time.sleep(pause)

    def _freeze(self, n):
        """The whole node stops, a second into its burn."""
        if self._ranks(n, 1):
            _signal(processes_in(self._spaces[n]), signal.SIGSTOP)
            self.closed.wait()
        self.closed.wait(0.3)


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def hall_of(count, folder):
    """Its nodes are hall-1 and so on, on links of 1 Gbit/s."""
    with ExitStack() as stack:
        switch, *spaces = (stack.enter_context(namespace()) for _ in range(count + 1))
        hall = Hall(switch, dict(enumerate(spaces, 1)), folder)
        try:
            yield hall
        finally:
            hall.closed.set()
            for thread in hall.threads:
                thread.join()
