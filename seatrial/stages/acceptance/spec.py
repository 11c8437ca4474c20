"""The settings of `seatrial accept` that are not the contract's."""

from seatrial.core.spec import Spec, UserPath


class AcceptSpec(Spec):
    sign: UserPath | None = None
    """An ssh key that signs the pack: a private one, or a public one that ssh-agent holds."""
    archive: bool = False
    """Whether the pack is also written as one zip file, beside its folder."""
    keep_going: bool = False
    """Whether a soak of an hour or more begins even though a clause has already failed."""
