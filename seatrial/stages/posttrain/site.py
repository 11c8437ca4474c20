"""The cluster and layout on which a trial post-trains."""

from dataclasses import dataclass
from pathlib import Path

from seatrial.core.devices import DeviceProfile
from seatrial.core.faults import FaultSpec
from seatrial.core.jobs import CheckpointSpec
from seatrial.core.layout import Layout
from seatrial.core.model_config import shape_in
from seatrial.launch.spec import Cluster
from seatrial.stages.posttrain.spec import PosttrainSpec
from seatrial.stages.train.energy import EnergySpec
from seatrial.stages.train.setup import check_training
from seatrial.stages.train.spec import TrainSpec


@dataclass(frozen=True)
class Site:
    """Where and how the trial trains."""

    cluster: Cluster
    layout: Layout
    train: TrainSpec
    checkpoint: CheckpointSpec
    faults: FaultSpec
    energy: EnergySpec
    seed: int
    profile: DeviceProfile | None = None

    @property
    def tuning_layout(self) -> Layout:
        """Uneven texts suit neither a pipeline nor split sequences, so those ranks take data."""
        layout = self.layout
        recompute = layout.recompute if isinstance(layout.recompute, str) else "full"
        changes = {"dp": layout.dp * layout.pp * layout.sp, "pp": 1, "sp": 1, "tp_overlap": False}
        return layout.model_copy(update=changes | {"recompute": recompute})


def check_site(spec: PosttrainSpec, site: Site, model: Path) -> int:
    """Refuses a layout that cannot train the model. Gives the most tokens of a conversation."""
    shape, context = shape_in(model)
    sizes = {"seq_len": min(spec.seq_len, context), "global_batch": spec.global_batch}
    train = site.train.model_copy(update=sizes | {"micro_batch": spec.micro_batch})
    check_training(shape, train, site.tuning_layout, site.cluster)
    return train.seq_len
