"""Leaves none of a trial's Prefect runs RUNNING."""

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterTags
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Crashed, State


def tag_of(trial_id: str) -> str:
    return f"seatrial-{trial_id}"


def settle(trial_id: str) -> None:
    """Sends what the client still holds, then ends what a kill or an ill-timed signal left open."""
    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
    ours = FlowRunFilter(tags=FlowRunFilterTags(all_=[tag_of(trial_id)]))
    crashed: State[None] = Crashed(message="Its process was stopped.")
    with get_client(sync_client=True) as client:
        for flow_run in client.read_flow_runs(flow_run_filter=ours):
            if flow_run.state and not flow_run.state.is_final():
                client.set_flow_run_state(flow_run.id, crashed, force=True)
        for task_run in client.read_task_runs(flow_run_filter=ours):
            if task_run.state and not task_run.state.is_final():
                client.set_task_run_state(task_run.id, crashed, force=True)
