"""A model's sizes, for the terminal."""

from seatrial.core.layout import Layout
from seatrial.core.layout_rules import check_layout
from seatrial.core.shape import Shape


def print_shape(shape: Shape, layout: Layout, seq_len: int) -> None:
    check_layout(layout, shape, seq_len, "fp32")
    sizes = shape.model_dump(exclude_defaults=True)
    rows = {
        "shape": ", ".join(f"{name} {value}" for name, value in sizes.items()),
        "parameters": f"{shape.params:,}",
        "in a token's matmuls": f"{shape.matmul_params:,}",
        "FLOPs a token": f"{shape.flops_per_token(seq_len):,} at train.seq_len={seq_len}",
    }
    if layout.pp > 1:
        rows["layers a stage"] = " ".join(
            str(len(stage)) for stage in layout.stages(shape, seq_len)
        )
    print(*(f"{name:<22}{value}" for name, value in rows.items()), "", sep="\n")
