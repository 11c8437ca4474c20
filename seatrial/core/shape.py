"""A decoder's dimensions, and the one count of its parameters and FLOPs."""

from typing import Self

from pydantic import model_validator

from seatrial.core.spec import Count, Positive, Spec


class Shape(Spec):
    layers: Count
    hidden: Count
    heads: Count
    kv_heads: Count
    head_size: Count
    ffn: Count
    vocab: Count
    rope_base: Positive = 10_000.0
    norm_eps: Positive = 1e-5

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                "Set model.kv_heads to a divisor."
            )
        if self.head_size % 2:
            raise ValueError(
                f"model.head_size={self.head_size} is odd, and RoPE rotates pairs. "
                "Set an even model.head_size."
            )
        return self

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def matmul_params(self) -> int:
        """The weights that each token is multiplied by: the output head in, the embedding out."""
        attention = 2 * self.hidden * (self.query_width + self.kv_width)
        feed_forward = 3 * self.hidden * self.ffn
        return self.layers * (attention + feed_forward) + self.hidden * self.vocab

    @property
    def params(self) -> int:
        norms = (2 * self.layers + 1) * self.hidden
        return self.matmul_params + self.vocab * self.hidden + norms

    def flops_per_token(self, seq_len: int, *, causal: bool = False) -> int:
        """Model FLOPs of a forward and backward pass, in the convention of PaLM.

        A multiply-add is 2 FLOPs and the backward pass costs twice the forward: 6 a weight.
        Attention has two products, QK and AV, of `query_width * seq_len` multiply-adds each.
        The causal mask makes half of those needless.
        """
        attention = 12 * self.layers * self.query_width * seq_len
        return 6 * self.matmul_params + (attention // 2 if causal else attention)
