"""The settings of the model, of its training, and of the energy and goodput estimates."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from seatrial.backends.kernels.spec import KernelSpec
from seatrial.core.shape import Activation, Architecture, Traits
from seatrial.core.spec import Count, CountOrZero, Positive, Precision, Share, Spec, UserPath
from seatrial.files.locations import path_or_name
from seatrial.model.config import NoiseSpec
from seatrial.training.dataset import Mix
from seatrial.training.job import OptimizerSpec
from seatrial.training.shuffle import Shuffle

JOULES_A_KWH = 3.6e6

LLAMA_3_DEVICE_MTBF_HOURS = 50_677


class _Sizes(Spec):
    architecture: Architecture = "llama"
    """`llama`, or `pangu`: learned positions, LayerNorm, GELU, tied embeddings, a query layer."""
    hidden: Count | None = None
    """The model's width. Unset: the sweep chooses among `scaling.candidates`."""
    layers: Count | None = None
    """Decoder blocks."""
    heads: Count | None = None
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads."""
    gqa: bool = True
    """Whether query heads share key and value heads, where `model.kv_heads` is unset."""
    head_size: Count | None = None
    """The width of a head."""
    ffn: Count | None = None
    """The feed-forward layer's width."""
    activation: Activation = "swiglu"
    """`swiglu`, or `gelu`, whose two matrices hold as many weights as SwiGLU's three."""
    tied: bool = False
    """Whether the output head is the embedding."""
    vocab: Count | None = None
    """Rows of the embedding. Unset: the tokenizer's size."""
    rope_base: Positive = 10_000.0
    """The base of RoPE's wavelengths."""
    positions: Count | None = None
    """How many positions `pangu` learns. Unset: `train.seq_len`."""
    context: Count | None = None
    """The sequence length at which it was published, which a cluster's plan assumes."""
    experts: CountOrZero = 0
    """Experts a layer, each `model.ffn` wide. With 0 the model is dense."""
    top_k: Count = 2
    """The experts that each token is sent to."""
    capacity: Positive | None = None
    """In training, an expert takes this many times its even share of a sequence. Unset: all."""
    aux_weight: Share = 0.01
    """The weight of the loss that balances the experts' load."""


class ModelSpec(Traits, _Sizes):
    """`hidden` is the one dial: each size that is left unset follows from it."""


class TrainSpec(Spec):
    enabled: bool = True
    """Whether `run` trains the full model."""
    init: Annotated[str | None, BeforeValidator(path_or_name)] = None
    """A Hugging Face folder or name, or a run's folder. It gives weights, shape and tokenizer."""
    budget_flops: Positive = 1e13
    """The full run's compute, from which unset sizes and steps follow."""
    steps: CountOrZero | None = None
    """Unset: as many as the budget pays for. With 0, the untrained model is exported."""
    hours: Positive | None = None
    """The full run ends once it has had this much steady time, if its steps last that long."""
    seq_len: Count = 256
    """Tokens a sequence."""
    global_batch: Count = 8
    """Sequences a step, over all ranks. Unless you type it, the pilots may change it."""
    micro_batch: Count | None = None
    """Sequences that a rank takes in one pass. Unset: its whole share."""
    lr: Positive | None = None
    """The peak learning rate. Unset: the pilots choose."""
    mix: Mix | None = None
    """The domains' weights, such as `{law:3,web:1}`. Unset: the pilots', or each one's size."""
    mask_documents: bool = False
    """Whether a token sees only its own document, of those that are packed into a sequence."""
    shuffle: Shuffle | None = None
    """`table`, which each rank holds, or `computed`. Unset: a table of up to a million samples."""
    precision: Precision | None = None
    """`fp32`, `bf16`, `fp16` or `fp8`. Unset: the backend's default."""
    compile: bool | None = None
    """Compile the model with `torch.compile`. Unset: if the run is long enough to repay it."""
    profile: bool = False
    """Trace the last three steps, and split their time by what it was spent on."""
    val_sequences: Count = 128
    """The most sequences that a validation reads."""
    validations: Count = 8
    """How often the full run is validated, its end included."""
    export: bool = True
    """Whether the trained model is written, in fp32. An exam and post-training need it."""
    kernels: KernelSpec = KernelSpec()
    optimizer: OptimizerSpec = OptimizerSpec()
    noise: NoiseSpec = NoiseSpec()

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.seq_len

    def steps_for(self, tokens: float) -> int:
        return max(1, round(tokens / self.tokens_per_step))


class EnergySpec(Spec):
    pue: Annotated[Positive, Field(ge=1)] = 1.0
    """The site's power over its devices' own. Raise it for cooling, and for the hosts too."""
    price_per_kwh: Positive | None = None
    """In any currency. Unset: no cost is given."""


class ProjectionSpec(Spec):
    devices: Count = 1024
    """The size of the cluster whose goodput is projected."""
    devices_per_node: Count = 8
    """Of that cluster. A plan takes its own devices and nodes."""
    device_mtbf_hours: Positive = LLAMA_3_DEVICE_MTBF_HOURS
    """Between failures of one device. The default is Llama 3's: 419 in 54 days on 16,384."""
    failures: UserPath | None = None
    """A cluster's own record of faults, as JSON or a table. It replaces the assumed rate."""
    record_nodes: Annotated[Count, Field(le=2**20)] | None = None
    """How many nodes that record covers, with those that never failed."""
    record_days: Annotated[Positive, Field(ge=1, le=3660)] | None = None
    """How many days it covers."""
    spare_nodes: Annotated[CountOrZero, Field(le=2**20)] | None = None
    """Unset: the number that gives the most goodput for each node bought."""
