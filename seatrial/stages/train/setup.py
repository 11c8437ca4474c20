"""What every training run of a trial shares, and the jobs that are made from it."""

from dataclasses import dataclass

from seatrial.backends.registry import load_backend
from seatrial.core.errors import BadInput
from seatrial.core.jobs import TrainJob
from seatrial.core.layout import Layout, check_precision, micro_batch_for
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision
from seatrial.launch.spec import Cluster
from seatrial.stages.data.stage import PreparedData
from seatrial.stages.train.ladder import rung_of, shape_of
from seatrial.stages.train.spec import ModelSpec, TrainSpec


def check_training(train: TrainSpec, layout: Layout, cluster: Cluster) -> None:
    micro_batch_for(layout, train.global_batch, train.micro_batch)
    check_precision(layout, precision_for(train, cluster))


def precision_for(train: TrainSpec, cluster: Cluster) -> Precision:
    offered = load_backend(cluster.backend.name).capabilities.precisions
    if train.precision and train.precision not in offered:
        raise BadInput(
            f"backend={cluster.backend.name} cannot train in train.precision={train.precision}. "
            f"Set train.precision to {' or '.join(offered)}."
        )
    return train.precision or offered[0]


@dataclass(frozen=True)
class Setup:
    data: PreparedData
    model: ModelSpec
    train: TrainSpec
    layout: Layout
    cluster: Cluster
    seed: int

    def __post_init__(self) -> None:
        check_training(self.train, self.layout, self.cluster)
        if (tokens := self.data.index.count("train")) <= self.train.seq_len:
            raise BadInput(
                f"The training split has {tokens} tokens, too few for one sequence of "
                f"train.seq_len={self.train.seq_len}. Add documents, or lower train.seq_len."
            )

    def shape(self, hidden: int) -> Shape:
        return shape_of(self.model, hidden, self.data.index.vocab)

    def rung(self, hidden: int) -> Shape:
        return rung_of(self.model, hidden, self.data.index.vocab)

    def budget_tokens(self, shape: Shape) -> float:
        return self.train.budget_flops / shape.flops_per_token(self.train.seq_len)

    def job(self, name: str, shape: Shape, steps: int, lr: float) -> TrainJob:
        train = self.train
        return TrainJob(
            name=name,
            tokens=self.data.tokens.absolute(),
            shape=shape,
            seed=self.seed,
            steps=steps,
            seq_len=train.seq_len,
            global_batch=train.global_batch,
            micro_batch=micro_batch_for(self.layout, train.global_batch, train.micro_batch),
            lr=lr,
            optimizer=train.optimizer,
            precision=precision_for(train, self.cluster),
            layout=self.layout,
            val_sequences=train.val_sequences,
        )
