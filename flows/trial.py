"""The trial: doctor, data -> scaling -> pilot -> plan -> train -> [posttrain] -> eval -> report."""

from prefect import flow

from seatrial.core.secrets import redacted
from seatrial.flows import tasks
from seatrial.flows.logbook import open_logbook
from seatrial.stages.trial.spec import Request


@flow(
    name="seatrial",
    flow_run_name="{request.out.name}",
    persist_result=False,
    validate_parameters=False,
)
def trial(request: Request, trial_id: str) -> None:
    """The logbook writes the result and the report, however the trial ends."""
    stages = request.stages
    with open_logbook(request, trial_id) as log:
        model = recipe = None
        device = tasks.doctor(log) if "doctor" in stages else None
        data = tasks.data(log) if "data" in stages else None
        if data and request.trains:
            setup = request.spec.setup(data, device)
            law = tasks.scaling(log, setup) if "scaling" in stages else None
            pilots = tasks.pilot(log, setup, law) if "pilot" in stages else None
            recipe = tasks.forecast(log, setup, law, pilots)
            setup = recipe.applied_to(setup)
            plan = tasks.plan(log, setup, recipe) if "plan" in stages else None
            model = tasks.train(log, setup, recipe, plan) if "train" in stages else None
            if "speedup" in stages:
                tasks.speedup(log, setup, recipe)
        if "posttrain" in stages:
            model, recipe = tasks.posttrain(log, model, device), None
        if "eval" in stages:
            tasks.evaluate(log, model, recipe)


# Prefect stores a flow's parameters.
_serialized = trial.serialize_parameters
trial.serialize_parameters = lambda parameters: redacted(_serialized(parameters))  # type: ignore[method-assign]
