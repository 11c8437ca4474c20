"""A decoder's dimensions, and the one count of its parameters and FLOPs."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from seatrial.core.messages import tr
from seatrial.core.spec import Count, CountOrZero, OneOrMany, Positive, Share, Spec

Architecture = Literal["llama", "pangu"]
Activation = Literal["swiglu", "gelu"]
Layers = Annotated[tuple[CountOrZero, ...], OneOrMany]
COLOURS = 3


class RopeScaling(Spec):
    factor: Positive
    """Rotations are slowed by this."""
    ramp: tuple[Positive, Positive] | None = None
    """Llama 3 slows those below the first of these turns a token, and none above the second."""
    original_context: Count | None = None
    """With this it is YaRN, whose other keys follow, under their names in transformers."""
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.ramp and self.original_context:
            keys = ("rope_scaling.ramp", "rope_scaling.original_context")
            raise ValueError(tr("model.{} cannot be combined with model.{}. Drop one.", *keys))
        return self

    @property
    def amplitude(self) -> float:
        """What YaRN multiplies the rotated dimensions by."""
        if not self.original_context or self.attention_factor:
            return self.attention_factor or 1.0
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1.0)

    def gain(self, mscale: float | None) -> float:
        return 1 + 0.1 * (mscale or 0) * math.log(max(1, self.factor))


class Traits(Spec):
    """What sets published models apart. The defaults give Llama, and with experts, Mixtral."""

    norm_eps: Positive = 1e-5
    """What RMSNorm adds to the mean square."""
    qkv_bias: bool = False
    """Whether the projections to queries, keys and values have a bias."""
    out_bias: bool = False
    """Whether attention's output projection has one."""
    up_bias: bool = False
    """Whether a dense feed-forward layer's first projections have one."""
    down_bias: bool = False
    """Whether its last has one."""
    qk_norm: bool = False
    """RMSNorm on each head's query and key, as in Qwen3."""
    window: Count | None = None
    """A sliding window: a token sees this many, itself included. Unset: all before it."""
    window_layers: Layers | None = None
    """The layers that have the window. Unset: all."""
    rope_scaling: RopeScaling | None = None
    """Linear, as `{factor:4}`, or YaRN, as `{factor:4,original_context:32768}`."""
    kv_rank: Count | None = None
    """Latent attention, as in DeepSeek: keys and values come from a vector this wide."""
    q_rank: Count | None = None
    """The same for its queries. Unset: they are projected directly."""
    rope_size: Count | None = None
    """In latent attention, how many of a head's dimensions are rotated. Unset: a third."""
    value_size: Count | None = None
    """In latent attention, the width of a head's value. Unset: the dimensions not rotated."""
    rope_interleaved: bool = True
    """In latent attention, whether RoPE pairs neighbours, and not the two halves."""
    dense_layers: Layers = ()
    """In a model with experts, the layers that have none."""
    dense_ffn: Count | None = None
    """Their feed-forward width. Unset: that of a token's experts together."""
    shared_ffn: CountOrZero = 0
    """The width of the shared experts, which every token passes through."""
    shared_gate: bool = False
    """Whether a sigmoid of the token weighs their output, as in Qwen2's experts."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """How the router scores the experts: `softmax`, or `sigmoid`."""
    normalize_gates: bool = True
    """Whether the chosen experts' scores are made to sum to 1."""
    gate_scale: Positive = 1.0
    """They are then multiplied by this."""
    expert_groups: Count = 1
    """Grouped routing: the experts form this many groups."""
    top_groups: Count = 1
    """A token's experts come from this many of them."""
    bias_rate: Share | None = None
    """A bias on the router's choice moves this far a step, toward an even load. Unset: none."""
    image_size: Annotated[Count, Field(le=2048)] | None = None
    """With it the model reads square pictures of this many pixels a side, and learns captions."""
    patch_size: Count = 16
    """Pixels a side of a patch, which becomes one token."""
    vision_layers: Count = 2
    """The vision encoder's blocks."""
    vision_hidden: Count = 64
    """Its width."""
    vision_heads: Count = 2
    """Its heads."""
    vision_ffn: Count = 256
    """Its feed-forward width."""


class _Sizes(Spec):
    architecture: Architecture = "llama"
    layers: Count
    hidden: Count
    heads: Count
    kv_heads: Count
    head_size: Count
    ffn: Count
    vocab: Count
    positions: CountOrZero = 0
    """Rows of PanGu-α's tables of learned positions and queries."""
    rope_base: Positive = 10_000.0
    experts: CountOrZero = 0
    top_k: Count = 2
    capacity: Positive | None = None
    aux_weight: Share = 0.01
    activation: Activation = "swiglu"
    tied: bool = False
    """PanGu-α has GELU and tied embeddings, whatever these two say."""
    is_scorer: bool = False
    """Its head gives a text one number, a reward."""


class Shape(Traits, _Sizes):
    @model_validator(mode="after")
    def _is_buildable(self) -> Self:
        if flaw := next(_flaws(self), None):
            raise ValueError(flaw)
        return self

    def identity(self) -> dict[str, Any]:
        """What names a run. Traits that the first release lacked count only where they are set."""
        later = Traits.model_fields.keys() - {"norm_eps", "qkv_bias", "rope_scaling"}
        unset = {key for key in later if getattr(self, key) == Traits.model_fields[key].default}
        return self.model_dump(mode="json", exclude=unset)

    @property
    def is_pangu(self) -> bool:
        """Learned positions, LayerNorm, biases, GELU, tied embeddings, and a query layer on top."""
        return self.architecture == "pangu"

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu" and not self.is_pangu

    @property
    def is_tied(self) -> bool:
        return (self.tied or self.is_pangu) and not self.is_scorer

    def has_bias(self, projection: Literal["qkv", "out", "up", "down"]) -> bool:
        return self.is_pangu or getattr(self, f"{projection}_bias")

    @property
    def outputs(self) -> int:
        return 1 if self.is_scorer else self.vocab

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def rotated_size(self) -> int:
        """Of a head."""
        return (self.rope_size or self.head_size // 6 * 2) if self.kv_rank else self.head_size

    @property
    def head_value_size(self) -> int:
        unrotated = self.head_size - self.rotated_size
        return (self.value_size or unrotated) if self.kv_rank else self.head_size

    @property
    def value_width(self) -> int:
        """Of attention's output."""
        return self.heads * self.head_value_size

    @property
    def dense_width(self) -> int:
        """Of the feed-forward layers that have no experts."""
        return (self.dense_ffn or self.top_k * self.ffn) if self.experts else self.ffn

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts) and layer not in self.dense_layers

    @property
    def expert_layers(self) -> int:
        return self.layers - self._among(self.dense_layers) if self.experts else 0

    def window_of(self, layer: int) -> int | None:
        return self.window if self.window_layers is None or layer in self.window_layers else None

    @property
    def patches(self) -> int:
        """The tokens that a picture takes, at the start of its sequence."""
        return ((self.image_size or 0) // self.patch_size) ** 2

    @property
    def attention_weights(self) -> int:
        """One layer's."""
        if not self.kv_rank:
            return 2 * self.hidden * (self.query_width + self.kv_width)
        queries = (self.q_rank or self.hidden) * self.query_width
        keys = self.kv_rank * self.heads * (self.head_size - self.rotated_size)
        values = (self.kv_rank + self.hidden) * self.value_width
        return self.hidden * self.latent_width + queries + keys + values

    @property
    def latent_width(self) -> int:
        """What latent attention first projects a token to."""
        return (self.q_rank or 0) + self.kv_rank + self.rotated_size if self.kv_rank else 0

    @property
    def matmul_params(self) -> int:
        """The weights that a token is multiplied by: the head and its own experts, no embedding."""
        return self._blocks_weights(self.top_k) + self.hidden * self.outputs

    @property
    def params(self) -> int:
        return self._params(self.experts)

    @property
    def active_params(self) -> int:
        """Without the experts that a token is not sent to."""
        return self._params(self.top_k)

    def flops_per_token(self, seq_len: int, *, causal: bool = False) -> int:
        """Model FLOPs of a forward and backward pass, in the convention of PaLM.

        A multiply-add is 2 FLOPs and the backward pass costs twice the forward: 6 a weight.
        The causal mask makes half of attention's FLOPs needless.
        """
        attention = self.all_attention_flops(seq_len)
        flops = 6 * self.matmul_params + (attention // 2 if causal else attention)
        if not self.patches:
            return flops
        unscored = 6 * self.hidden * self.outputs * (self.patches - 1)
        return flops + (self.picture_flops - unscored) // seq_len

    def attention_flops(self, seq_len: int, window: int | None = None) -> int:
        """One layer's two products, QK and AV, over twice the keys that a token sees on average."""
        seen = min(window or seq_len, seq_len)
        return 6 * (self.query_width + self.value_width) * seen * (2 * seq_len - seen) // seq_len

    def all_attention_flops(self, seq_len: int) -> int:
        chosen = self.window_layers
        windowed = self.layers if chosen is None else self._among(chosen)
        whole, short = self.attention_flops(seq_len), self.attention_flops(seq_len, self.window)
        return windowed * short + (self.layers - windowed) * whole

    def block_flops(self, seq_len: int, layer: int) -> int:
        weights = self._block_weights(self.top_k if self.has_experts(layer) else 0)
        return 6 * weights + self.attention_flops(seq_len, self.window_of(layer))

    def blocks_flops(self, seq_len: int) -> int:
        return 6 * self._blocks_weights(self.top_k) + self.all_attention_flops(seq_len)

    @property
    def picture_flops(self) -> int:
        """The vision encoder's and the projector's. Pixels need no gradient."""
        ends = 4 * self._patch_weights + 6 * self._projector_weights
        return self.vision_blocks_flops + self.patches * ends

    @property
    def vision_blocks_flops(self) -> int:
        attention = 12 * self.vision_layers * self.vision_hidden * self.patches
        return self.patches * (6 * self._vision_blocks_weights + attention)

    @property
    def vision_params(self) -> int:
        if not self.patches:
            return 0
        a_block = 9 * self.vision_hidden + self.vision_ffn  # biases and LayerNorms
        ends = (1 + self.patches) * self.vision_hidden + 2 * self.hidden
        matrices = self._patch_weights + self._vision_blocks_weights + self._projector_weights
        return matrices + self.vision_layers * a_block + ends

    @property
    def _patch_weights(self) -> int:
        return COLOURS * self.patch_size**2 * self.vision_hidden

    @property
    def _vision_blocks_weights(self) -> int:
        width = self.vision_hidden
        return self.vision_layers * width * (4 * width + 2 * self.vision_ffn)

    @property
    def _projector_weights(self) -> int:
        return self.hidden * (self.vision_hidden + self.hidden)

    def _among(self, layers: tuple[int, ...]) -> int:
        """A model may be cut to fewer layers than a list names."""
        return sum(layer < self.layers for layer in set(layers))

    def _params(self, experts: int) -> int:
        tables = self.vocab * self.hidden + self.outputs * self.hidden * (not self.is_tied)
        norms = (2 * self.layers + 1) * self.hidden * (2 if self.is_pangu else 1)
        norms += self.layers * (2 * self.head_size * self.qk_norm)
        norms += self.layers * ((self.kv_rank or 0) + (self.q_rank or 0))
        inward = self.latent_width or self.query_width + 2 * self.kv_width
        biases = self.layers * (inward * self.has_bias("qkv") + self.hidden * self.has_bias("out"))
        ups = (2 if self.is_gated else 1) * self.dense_width * self.has_bias("up")
        biases += (self.layers - self.expert_layers) * (ups + self.hidden * self.has_bias("down"))
        positions = 2 * self.positions * self.hidden * self.is_pangu
        rest = norms + biases + positions + self.vision_params
        return self._blocks_weights(experts) + tables + rest

    def _blocks_weights(self, experts: int) -> int:
        routed, dense = self.expert_layers, self.layers - self.expert_layers
        return routed * self._block_weights(experts) + dense * self._block_weights(0)

    def _block_weights(self, experts: int) -> int:
        """With none, a dense layer's."""
        if not experts:
            matrices = 3 if self.is_gated else 2
            return self.attention_weights + matrices * self.hidden * self.dense_width
        gates = self.experts + bool(self.shared_gate and self.shared_ffn)
        widths = 3 * (experts * self.ffn + self.shared_ffn) + gates
        return self.attention_weights + self.hidden * widths


def _flaws(shape: Shape) -> Iterator[str]:
    if shape.heads % shape.kv_heads:
        yield tr(
            "model.kv_heads={} does not divide model.heads={}. Set model.kv_heads to a divisor.",
            shape.kv_heads,
            shape.heads,
        )
    if shape.head_size % 2 and not shape.is_pangu:
        yield tr(
            "model.head_size={} is odd, and RoPE rotates pairs. Set an even model.head_size.",
            shape.head_size,
        )
    if shape.experts:
        yield from _flaws_of_experts(shape)
    for applies, key, other in (
        (shape.is_pangu and shape.qk_norm, "qk_norm", "architecture=pangu"),
        (shape.is_pangu and shape.kv_rank, "kv_rank", "architecture=pangu"),
        (shape.is_pangu and shape.image_size, "image_size", "architecture=pangu"),
        (shape.kv_rank and shape.qk_norm, "qk_norm", "kv_rank"),
        (shape.q_rank and not shape.kv_rank, "q_rank", "kv_rank=null"),
    ):
        if applies:
            yield tr("model.{} cannot be combined with model.{}. Drop one.", key, other)
    rotated = shape.rotated_size
    is_sound = 0 < rotated < shape.head_size >= shape.head_value_size and rotated % 2 == 0
    if shape.kv_rank and not (is_sound and shape.kv_heads == shape.heads):
        yield tr(
            "Latent attention needs model.kv_heads={}, an even model.rope_size below "
            "model.head_size={}, and a model.value_size no larger. Set those.",
            shape.heads,
            shape.head_size,
        )
    for part, whole in (("patch_size", "image_size"), ("vision_heads", "vision_hidden")):
        if shape.image_size and getattr(shape, whole) % getattr(shape, part):
            yield _no_divisor(shape, part, whole)


def _flaws_of_experts(shape: Shape) -> Iterator[str]:
    if shape.experts < shape.top_k:
        yield tr(
            "model.top_k={} is more than model.experts={}. Set model.top_k={}.",
            shape.top_k,
            shape.experts,
            shape.experts,
        )
    if shape.is_pangu:
        yield tr("PanGu-α has no experts. Set model.experts=0, or use a moe model.")
    if not shape.is_gated:
        yield tr("Experts are SwiGLU. Set model.activation=swiglu, or model.experts=0.")
    if not shape.expert_layers:
        yield tr("model.dense_layers names every layer. Raise model.layers, or name fewer.")
    if shape.experts % shape.expert_groups:
        yield _no_divisor(shape, "expert_groups", "experts")
    least = math.ceil(shape.top_k * shape.expert_groups / shape.experts)
    if not least <= shape.top_groups <= shape.expert_groups:
        yield tr(
            "model.top_groups={} cannot give a token its experts. Set it from {} to {}.",
            shape.top_groups,
            least,
            shape.expert_groups,
        )


def _no_divisor(shape: Shape, part: str, whole: str) -> str:
    return tr(
        "model.{}={} does not divide model.{}={}. Change one.",
        part,
        getattr(shape, part),
        whole,
        getattr(shape, whole),
    )
