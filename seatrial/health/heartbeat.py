"""A rank's heartbeat, and the time that it has spent waiting in collectives."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from seatrial.health.watchdog import BEAT_SECONDS, Beat

BACKGROUND_THREAD = "checkpoint"
"""The collectives of a thread whose name begins so hold up no step, unless one waits for it."""
_STEPS_REMEMBERED = 20
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single", "barrier"),
    *("broadcast", "reduce", "reduce_scatter_tensor", "send", "recv"),
)


class Heartbeat:
    def __init__(self) -> None:
        self._progress_at = time.monotonic()
        self._steps: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._steps_taken = 0
        self._waiting = self._is_unhurried = False
        self._awaited: str | None = None
        self._waiting_threads: list[str] = []
        self._host_waits = 0.0
        self._device_waits: list[tuple[torch.Event, torch.Event]] = []
        self._send: Callable[[Beat], None] | None = None
        self._sending = threading.Lock()

    def progress(self) -> None:
        self._progress_at = time.monotonic()

    def stepped(self, seconds: float) -> None:
        """Records a step's time, from which the watchdog knows what pause is a hang."""
        self._steps_taken += 1
        if self._steps_taken == 2:  # the first may have compiled, or opened links
            self._steps.clear()
        self._steps.append(seconds)
        self.progress()
        if self._steps_taken <= 2:
            self._beat()

    def stop_stepping(self) -> None:
        self._steps.clear()
        self._steps_taken = 0
        self._beat()

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        self._is_unhurried = True
        try:
            yield
        finally:
            self.progress()
            self._is_unhurried = False

    @contextmanager
    def awaiting_background(self, thread: str = BACKGROUND_THREAD) -> Iterator[None]:
        """Counts that pool's progress and waits as the rank's own."""
        self.progress()
        self._awaited = f"{thread}_0"
        try:
            yield
        finally:
            self._awaited = None

    def background_progress(self) -> None:
        if self._awaited == threading.current_thread().name:
            self.progress()

    def take_waited_seconds(self) -> float:
        """Time in collectives since the last call. It waits for a device's last one."""
        seconds, self._host_waits = self._host_waits, 0.0
        for began, ended in self._device_waits:
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
        self._device_waits = []
        return seconds

    def beat_into(self, send: Callable[[Beat], None]) -> None:
        self._send = send
        threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True).start()

    def watch_collectives(self, device: torch.device) -> None:
        """Wraps the collectives. Call it before DeepSpeed starts, which keeps references."""
        for name in _COLLECTIVES:
            setattr(dist, name, self._watched(getattr(dist, name), device))
        dist.Work.wait = self._watched(dist.Work.wait, device)  # type: ignore[method-assign]

    def _watched(self, collective: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        @wraps(collective)
        def watched(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread().name.startswith(BACKGROUND_THREAD):
                with self._waiting_in_background():
                    return collective(*arguments, **options)
            if self._waiting:
                return collective(*arguments, **options)
            self.progress()  # or long work before it would count as a long wait
            # An accelerator's host only queues the collective, so the device does the timing.
            timed_there = device.type != "cpu" and bool(self._steps) and not self._is_unhurried
            mark = _mark(device) if timed_there else None
            self._waiting, began = True, time.perf_counter()
            try:
                return collective(*arguments, **options)
            finally:
                self._waiting = False
                self.progress()
                if mark is None:
                    self._host_waits += time.perf_counter() - began
                else:
                    self._device_waits.append((mark, _mark(device)))

        return watched

    @contextmanager
    def _waiting_in_background(self) -> Iterator[None]:
        self.background_progress()
        self._waiting_threads.append(name := threading.current_thread().name)
        try:
            yield
        finally:
            self._waiting_threads.remove(name)

    def _keep_beating(self) -> None:
        while True:
            self._beat()
            time.sleep(BEAT_SECONDS)

    def _beat(self) -> None:
        if self._send is None:
            return
        with self._sending, suppress(OSError, RuntimeError):  # a device in trouble may raise
            is_queued = any(a.query() and not b.query() for a, b in self._device_waits.copy())
            is_held_up = self._awaited in self._waiting_threads
            beat = Beat(
                waiting=self._waiting or is_queued or is_held_up,
                idle_seconds=time.monotonic() - self._progress_at,  # after `waiting`, so not older
                step_seconds=max(self._steps.copy(), default=None),
                is_unhurried=self._is_unhurried,
            )
            self._send(beat)


def _mark(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event
