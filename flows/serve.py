"""`seatrial serve`: serves the nightly trial and the weekly sweep, until it is interrupted."""

import importlib
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import available_timezones

from seatrial.compose import compose, requests_for
from seatrial.core.errors import BadInput, suggest
from seatrial.core.installed import require
from seatrial.core.messages import localized, tr
from seatrial.core.secrets import redact
from seatrial.flows.servers import check_port, prefect_server, users_prefect_url
from seatrial.flows.session import check_requests
from seatrial.trial.spec import ScheduleSpec


def serve_schedules(overrides: Sequence[str]) -> None:
    require("`seatrial serve`", "prefect", "uvicorn", "cronsim", "apprise", "requests")
    from seatrial.flows.webhook import webhook_url

    spec = compose(overrides)
    schedule = spec.schedule
    if spec.out:
        raise BadInput("With out set, every night would find the first night's run. Set home.")
    _check_times(schedule)
    webhook_url()
    times = ("schedule.nightly.", "schedule.weekly.", "schedule.screen.")
    shared = [
        *(one for one in overrides if not one.lstrip("+").startswith(times)),
        f"home={spec.home}",
    ]
    parameters = {
        "nightly": _merged(shared, schedule.nightly.overrides),
        # Its seeds and settings vary, so it has no one baseline.
        "weekly": _merged([*shared, "compare.baseline=null"], schedule.weekly.overrides),
    }
    if schedule.screen.cron:
        parameters["screen"] = _merged(
            [*shared, "compare.baseline=null"], schedule.screen.overrides
        )
    for name, given in parameters.items():
        if any(redact(one) != one for one in given):
            raise BadInput(
                "An override holds a token or a password, which Prefect would store. "
                "Give it in an environment variable."
            )
        command = "screen" if name == "screen" else "run"
        check_requests(requests_for(command, given, multirun=name == "weekly"))
    if not users_prefect_url():
        fix = tr("Set schedule.port, or set PREFECT_API_URL if your Prefect server is there.")
        check_port("127.0.0.1", schedule.port, fix)
    flows = "seatrial.flows.scheduled"
    with prefect_server(spec.home, lambda: importlib.import_module(flows), schedule.port):
        _serve(schedule, parameters)


def _serve(schedule: ScheduleSpec, parameters: dict[str, list[str]]) -> None:
    from prefect import serve
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from seatrial.flows import scheduled

    deployments = []
    for name, overrides in parameters.items():
        cron = getattr(schedule, name).cron
        deployments.append(
            getattr(scheduled, name).to_deployment(
                name,
                schedule=Cron(cron, timezone=schedule.timezone) if cron else None,
                parameters={"overrides": overrides},
                entrypoint_type=EntrypointType.MODULE_PATH,  # a wheel has no file to point to
            )
        )
        print(f"{name}: {f'{cron} ({schedule.timezone})' if cron else localized('no schedule')}")
    print(localized("Prefect is at {}.", redact(users_prefect_url() or "").removesuffix("/api")))
    print(localized("Press Ctrl-C to stop, which pauses the schedules."), flush=True)
    serve(*deployments, limit=1, print_starting_message=False)


def _merged(first: Sequence[str], later: Sequence[str]) -> list[str]:
    return list({one.partition("=")[0]: one for one in [*first, *later]}.values())


def _check_times(schedule: ScheduleSpec) -> None:
    from cronsim import CronSim, CronSimError

    if schedule.timezone not in (zones := available_timezones()):
        hint = suggest(schedule.timezone, zones)
        fix = hint if hint.startswith("Did") else tr("Give one such as Asia/Shanghai.")
        raise BadInput("schedule.timezone={} is not known. {}", schedule.timezone, fix)
    for name in ("nightly", "weekly", "screen"):
        try:
            if (cron := getattr(schedule, name).cron) is not None:
                CronSim(cron, datetime.now())
        except CronSimError as error:
            raise BadInput(
                "schedule.{}.cron={} is not valid: {}. Write it as '0 2 * * *'.", name, cron, error
            ) from None
