"""Which device each rank has, as failing ones are left out."""

from collections import Counter
from collections.abc import Collection

from seatrial.core.job_file import Place
from seatrial.core.jobs import TrainJob
from seatrial.core.layout_rules import largest_divisor
from seatrial.launch.spec import Cluster


class Roster:
    def __init__(self, job: TrainJob, cluster: Cluster) -> None:
        self._job = job
        working = cluster.nodes_for(job.ranks)
        self._each = job.ranks // working
        self.nodes = working + cluster.spare_nodes
        slots = self._each + cluster.launcher.spares - cluster.spare_nodes
        self._free = {node: list(range(slots)) for node in range(self.nodes)}
        self.strikes: Counter[Place] = Counter()

    def isolate(self, place: Place) -> None:
        self._free[place.node] = [slot for slot in self._free[place.node] if slot != place.slot]

    def can_do_without(self, place: Place, nodes: Collection[int]) -> bool:
        """Whether some layout would be left."""
        slots = self._free[place.node]
        self.isolate(place)
        try:
            return self.assign(nodes) is not None
        finally:
            self._free[place.node] = slots

    def assign(self, nodes: Collection[int]) -> tuple[TrainJob, list[Place]] | None:
        """The job as it was, on spares if need be. Else with fewer data ranks, or None."""
        job, tensor = self._job, self._job.layout.tp
        usable = {n: self._free[n][: self._each] for n in sorted(nodes)}
        places = [
            Place(node=node, slot=slot)
            for node in sorted(usable, key=lambda node: -len(usable[node]))
            for slot in usable[node][: len(usable[node]) // tensor * tensor]  # whole tensor groups
        ]
        for dp in range(job.layout.dp, 0, -1):
            layout = job.layout.model_copy(update={"dp": dp})
            if layout.ranks <= len(places) and not (job.global_batch % dp or dp % layout.ep):
                micro = largest_divisor(job.global_batch // dp, up_to=job.micro_batch)
                changed = job.model_copy(update={"layout": layout, "micro_batch": micro})
                return changed, places[: layout.ranks]
        return None
