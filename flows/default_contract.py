"""A contract for the devices at hand, as a start. Its speeds are shares of modelled ones."""

from collections.abc import Iterator

from seatrial.backends.profiles import shipped_name
from seatrial.core.errors import BadInput
from seatrial.flows.contract_runs import Site, Work
from seatrial.stages.acceptance.metrics import NODES_FAILED, NUMERICS, STEADY
from seatrial.stages.train.metrics import PER_DEVICE
from seatrial.stages.verdict.published import like_for_like

_LARGE, _TWIN = "dense_8b", "dense_8b_tiny"
# A twin's step is mostly overhead, which a plan gives too little time.
_OF_THE_PLAN = {_LARGE: 0.75, _TWIN: 0.25}
_OF_THE_LINKS = 0.5


def default_contract(site: Site) -> str:
    device = site.profile and shipped_name(site.profile.name)
    lines = [
        "# A start, written by `seatrial accept`. Put your own contract's figures in its place.",
        "format: 1",
        "cluster: " + ("this machine" if site.spec.cluster.is_this_machine else "this cluster"),
        *[f"device: {device}"] * bool(device),
        f"devices: {site.devices}",
        "clauses:",
        *(f"  {line}" for line in _clauses(site)),
    ]
    return "\n".join(lines) + "\n"


def _clauses(site: Site) -> Iterator[str]:
    is_emulated, profile = site.spec.cluster.capabilities.emulates, site.profile
    if not is_emulated:
        yield f"- {{metric: {NODES_FAILED}, at_most: 0, minutes: {0.25 if site.is_host else 15}}}"
    yield f"- {{workload: {_TWIN}, metric: {NUMERICS}, at_most: 0}}"
    work = _largest_that_fits(site)
    covered = work.covered()
    of_it = f"workload: {work.name}" + f", devices: {covered}" * (covered != site.devices)
    precision = profile and (site.spec.train.precision or next(iter(profile.peak_tflops)))
    if profile and like_for_like(work.name, 1, profile.name, str(precision), covered):
        yield "# Another trainer's speed, so a gap may be the software's."
        yield f"- {{{of_it}, metric: {PER_DEVICE}, at_least: 0.95, of: published}}"
    elif plan := work.plan():
        share = _OF_THE_PLAN[work.name]
        yield f"# {share:.0%} of the plan's speed, which is modelled."
        rate = _rounded(share * plan.tokens_per_s / covered)
        yield f"- {{{of_it}, metric: {PER_DEVICE}, at_least: {rate} tokens/s}}"
    if profile and profile.inside and not site.is_host and site.devices > 1:
        rates = [profile.inside.gb_per_s]
        if profile.between and site.devices > profile.devices_per_node:
            rates.append(profile.between.gb_per_s * profile.devices_per_node)
        yield f"# {_OF_THE_LINKS:.0%} of what the device's profile gives a node's links."
        rate = _rounded(_OF_THE_LINKS * min(rates))
        yield f"- {{metric: doctor/all_reduce_gb_per_s, at_least: {rate} GB/s}}"
    goodput, time = ("95%", "hours: 2") if work.name == _LARGE else ("80%", "minutes: 0.25")
    yield f"- {{{of_it}, metric: {STEADY}, at_least: {goodput}, {time}}}"
    yield f"- {{{of_it}, metric: drill/noticed_share, at_least: 100%}}"


def _largest_that_fits(site: Site) -> Work:
    if not site.is_host:
        try:
            (work := Work(site, _LARGE, (), site.devices)).plan()
        except BadInput:
            pass
        else:
            return work
    return Work(site, _TWIN, (), site.devices)


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):.10g}"
