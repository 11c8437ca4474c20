"""Which rack, or leaf switch, each host is in."""

import re
from collections.abc import Iterator

from seatrial.backends.counters.tools import Unread, output_of
from seatrial.core.errors import BadInput
from seatrial.core.spec import users_path
from seatrial.files.audit import Audit
from seatrial.files.names import columns_of
from seatrial.files.rows import without_totals
from seatrial.files.tables import TABLE_SUFFIXES, read_table, table_suffix
from seatrial.launch.hosts import expanded, list_in

_KEY = "screen.topology"
_LISTED = re.compile(r"\s*([^:：\s][^:：]*?)\s*[:：]\s*(\S.*)")


def read_racks(given: str) -> dict[str, str]:
    """By host, in lower case. One that is under several switches, one a rail, takes the first."""
    racks: dict[str, str] = {}
    for where, rack, hosts in _entries(given):
        for host in expanded(hosts, where):
            racks.setdefault(host.lower(), rack)
    if not racks:
        raise BadInput(
            "{}={} names no host. Give Slurm's topology.conf, a table with the columns host and "
            "rack, or lines such as `rack1: node[01-16]`.",
            _KEY,
            given,
        )
    return racks


def _entries(given: str) -> Iterator[tuple[str, str, str]]:
    file = users_path(given)
    if table_suffix(file) in TABLE_SUFFIXES:
        # A bad row refuses it. So does a host that it lacks, later: none is lost in silence.
        rows = read_table(file, ["host", "rack"], columns_of("topology"))
        for row in without_totals(rows, Audit()):
            if not (row.cells.get("host", "").strip() and row.cells.get("rack", "").strip()):
                raise BadInput("{} needs both a host and a rack.", row.where)
            yield row.where, row.cells["rack"].strip(), row.cells["host"]
        return
    text = _from_slurm() if given == "slurm" else list_in(_KEY, file)
    for number, line in enumerate(text.replace("\\\n", " ").splitlines(), 1):
        where = f"{given}:{number}"
        fields = {
            key.lower(): value
            for key, value in re.findall(r"(\w+)\s*=\s*(\S+)", line.replace('"', ""))
        }
        if name := fields.get("switchname") or fields.get("blockname"):
            # `scontrol` lists every node again under each switch above its leaf.
            if "nodes" in fields and "switches" not in fields:
                yield where, name, fields["nodes"]
        elif match := _LISTED.fullmatch(line):
            yield where, match[1], re.sub(r"^\[(.*)\]$", r"\1", match[2].strip())
        elif line.strip() and (not fields or "nodes" in fields):
            raise BadInput("{} is not a rack with its hosts. Write `rack1: node[01-16]`.", where)


def _from_slurm() -> str:
    try:
        return output_of("scontrol", "show", "topology")
    except Unread as error:
        raise BadInput(error.args[0]) from None
