"""Makes Prefect's flows and tasks of plain functions, which run with Prefect or without it.

Prefect's engine runs on a thread of its own. When it reaches the function, the caller's thread
runs that, once, and hands the engine the outcome. So a server that fails or hangs can neither
repeat a stage, nor lose its result, nor hold it up for longer than we choose to wait.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

from seatrial.core.errors import BadInput, first_line
from seatrial.core.installed import is_installed
from seatrial.core.messages import tr
from seatrial.core.secrets import redacted
from seatrial.report.terminal import say

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PATIENCE_SECONDS = 30
_HURRIED_SECONDS = 10
"""After Ctrl-C."""
_LAST_CHANCE_SECONDS = 2
"""For a flow to record its end on a server that was lost, and may be back."""
_RETRIES = 1

_is_lost = _is_left_out = False
_handover: ContextVar[tuple[Future[Context], Future[Any]]] = ContextVar("handover")


def has_prefect() -> bool:
    return not (_is_lost or _is_left_out) and is_installed("prefect")


@contextmanager
def without_prefect() -> Iterator[None]:
    global _is_left_out
    was_left_out, _is_left_out = _is_left_out, True
    try:
        yield
    finally:
        _is_left_out = was_left_out


def flow(name: str, run_name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    def make(body: Callable[..., Any]) -> Callable[..., Any]:
        from prefect import Flow

        made = Flow(
            body, name, flow_run_name=run_name, persist_result=False, validate_parameters=False
        )
        serialized = made.serialize_parameters  # Prefect stores a flow's parameters
        made.serialize_parameters = lambda parameters: redacted(serialized(parameters))  # type: ignore[method-assign]
        return made

    return lambda function: _managed(make, function)


def task(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    def make(body: Callable[..., Any]) -> Callable[..., Any]:
        from prefect import Task
        from prefect.cache_policies import NO_CACHE
        from prefect.context import TagsContext

        # Prefect's cache keys miss changed code and changed files. The store does the caching.
        made = Task(body, name, cache_policy=NO_CACHE, persist_result=False, retries=0)

        def untagged(*args: object, **kwargs: object) -> object:
            """A tag costs a write to the server, which SQLite refuses while it stores events."""
            with TagsContext(current_tags=set()):
                return made(*args, **kwargs)

        return untagged

    return lambda function: _managed(make, function)


def _managed(
    make: Callable[[Callable[..., Any]], Callable[..., Any]], function: Callable[_P, _R]
) -> Callable[_P, _R]:
    @wraps(function)
    def stand_in(*_: object, **__: object) -> _R:
        reached, outcome = _handover.get()
        reached.set_result(copy_context())
        return outcome.result()

    engine = cache(partial(make, stand_in))

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not has_prefect():
            return function(*args, **kwargs)
        return _run_beside(partial(engine(), *args, **kwargs), partial(function, *args, **kwargs))

    return run


def _run_beside(engine: Callable[[], object], work: Callable[[], _R]) -> _R:
    reached, outcome = Future[Context](), Future[_R]()

    def start() -> None:
        _handover.set((reached, outcome))
        engine()

    ended = _in_background(start)
    try:
        awaited: list[Future[Any]] = [reached, ended]
        wait(awaited, _PATIENCE_SECONDS, FIRST_COMPLETED)
        if not reached.done():
            _give_up_on(ended)
        # The engine's context tells the tasks within which flow they belong to.
        result = reached.result().run(work) if reached.done() else work()
    except BaseException as error:
        outcome.set_exception(error)
        _await(ended, error)
        raise
    outcome.set_result(result)
    _await(ended, None)
    return result


def _in_background(call: Callable[[], _R]) -> Future[_R]:
    """Not an executor, whose threads are waited for at exit."""
    future = Future[_R]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], name="prefect", daemon=True).start()
    return future


def _await(ended: Future[Any], ours: BaseException | None) -> None:
    """`ours` is the work's own error, which the engine raises again."""
    seconds = _PATIENCE_SECONDS if isinstance(ours, Exception | None) else _HURRIED_SECONDS
    wait([ended], _LAST_CHANCE_SECONDS if _is_lost else seconds)
    if not ended.done() or ended.exception() not in (None, ours):
        _give_up_on(ended)


def _problem_of(ended: Future[Any]) -> str:
    error = ended.exception() if ended.done() else None
    return first_line(error) if error else tr("it gave no answer in time")


def _give_up_on(ended: Future[Any]) -> None:
    go_on_without_prefect(tr("Prefect's server was lost: {}.", _problem_of(ended).rstrip(".")))


def go_on_without_prefect(why: str) -> None:
    """For the rest of the command."""
    global _is_lost
    if _is_lost:
        return
    _is_lost = True
    say("{} The work goes on without Prefect.", why)
    from prefect._internal.concurrency.services import _QueueServiceBase

    # At exit, Prefect would retry each event and log line that it holds, with no time limit.
    drained = Future[bool]()
    drained.set_result(False)
    _QueueServiceBase._drain = lambda self, at_exit=False: drained  # type: ignore[method-assign]
    # Its threads would go on complaining, also once standard error is the terminal again.
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("prefect")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)


def tell_prefect(call: Callable[[], object]) -> None:
    """Makes a call to the server that no outcome depends on."""
    if has_prefect():
        _await(_in_background(call), None)


def check_users_server() -> None:
    from prefect import get_client

    def ask() -> None:
        with get_client(sync_client=True) as client:
            if problem := client.api_healthcheck():
                raise problem

    wait([asked := _in_background(ask)], _PATIENCE_SECONDS)
    if problem := asked.exception() if asked.done() else TimeoutError():
        raise BadInput(
            "The server at PREFECT_API_URL does not answer ({}). Start it, or unset the "
            "variable to use a temporary server.",
            type(problem).__name__,
        )


@contextmanager
def orchestrated(trial_id: str) -> Iterator[None]:
    """Tags the trial's runs in Prefect, and settles them however it ends."""
    if not has_prefect():
        yield
        return
    from prefect import tags
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    tag = f"seatrial-{trial_id}"
    with temporary_settings(set_defaults={PREFECT_CLIENT_MAX_RETRIES: _RETRIES}):
        try:
            with tags(tag):
                yield
        finally:
            tell_prefect(partial(_settle, tag))


def _settle(tag: str) -> None:
    """Sends what the client still holds, then ends what a kill or an ill-timed signal left open."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterTags
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.states import Crashed, State

    APILogWorker.drain_all()
    EventsWorker.drain_all()
    ours = FlowRunFilter(tags=FlowRunFilterTags(all_=[tag]))
    crashed: State[None] = Crashed(message=tr("Its process was stopped."))
    with get_client(sync_client=True) as client:
        for flow_run in client.read_flow_runs(flow_run_filter=ours):
            if flow_run.state and not flow_run.state.is_final():
                client.set_flow_run_state(flow_run.id, crashed, force=True)
        for task_run in client.read_task_runs(flow_run_filter=ours):
            if task_run.state and not task_run.state.is_final():
                client.set_task_run_state(task_run.id, crashed, force=True)
