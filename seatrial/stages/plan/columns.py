"""The columns of a table of runs. `conf/columns/plan.yaml` has their other names."""

from seatrial.files.names import Columns, columns_of

MEASURED = "tokens_per_s_per_device"


def plan_columns() -> Columns:
    return columns_of("plan")
