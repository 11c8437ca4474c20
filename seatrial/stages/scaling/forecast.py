"""What the law predicts of the planned run."""

from seatrial.core.results import Findings
from seatrial.stages.scaling.law import Law, Observation


def forecast_of(
    law: Law, pilot: Observation | None, params: float, tokens: float, unique: float | None = None
) -> Findings:
    """The law's loss, scaled by how far the final recipe's pilot came from the law."""
    loss = swept = law.loss(params, tokens, unique)
    if pilot:
        loss *= pilot.loss / law.loss(pilot.params, pilot.tokens, pilot.unique_tokens)
    modelled = {"predicted_loss": loss, "uncorrected_loss": swept}
    factor = float(law.margins(params, tokens, unique)[0])
    if law.doubt:
        modelled |= {"predicted_loss_low": loss / factor, "predicted_loss_high": loss * factor}
    if law.exam:
        bits, margin = law.exam.predict(loss, loss * (factor - 1))
        for end, value in {"": bits, "_low": bits - margin, "_high": bits + margin}.items():
            modelled[f"predicted_bits_per_byte{end}"] = max(0.0, value)
    return Findings(modelled={f"scaling/{name}": value for name, value in modelled.items()})
