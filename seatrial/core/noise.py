from seatrial.core.spec import Share, Spec


class NoiseSpec(Spec):
    """Gaussian noise in training steps, as a share of each token's root mean square."""

    embeddings: Share = 0.0
    """The strength of the noise that training adds to the embeddings."""
    hidden: Share = 0.0
    """The strength of the noise that training adds to each block's output."""

    @property
    def is_on(self) -> bool:
        return bool(self.embeddings or self.hidden)
