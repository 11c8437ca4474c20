"""Lists of hosts and of racks, and who is left out of a run."""

import pytest

from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.launch.slurm import sbatch_options
from seatrial.stages.screen.stage import scope_of
from seatrial.stages.screen.topology import read_racks

SSH = ["launcher=torchrun", "launcher.hosts=root@n[1-4]"]
TOPOLOGIES = {
    "topology.conf": '# hall 2\nSwitchName="甲" Nodes=n[1-2]\n'
    "switchname=b \\\n nodes=n3,N4 LinkSpeed=1\n"
    "SwitchName=top Switches=甲,b\n",
    "scontrol.txt": "SwitchName=top Level=1 Nodes=n[1-4] Switches=甲,b\n"
    "SwitchName=甲 Level=0 Nodes=n[1-2]\nSwitchName=b Level=0 Nodes=n[3-4]\n",
    "blocks.conf": "BlockName=甲 Nodes=n[1-2]\nBlockName=b Nodes=n[3-4]\nBlockSizes=2\n",
    "racks.yaml": "\ufeff甲: [n1, n2]\r\n\r\nb：n[3-4]\r\n",
    "racks.csv": "二号厅\n\n机柜;主机名\n甲;n1\n甲;n2\n\nb;n[3-4]\n",
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_each_form_of_a_topology_gives_the_same_racks(tmp_path, name):
    (tmp_path / name).write_bytes(TOPOLOGIES[name].encode("gbk" if "csv" in name else "utf-8"))
    assert read_racks(str(tmp_path / name)) == {"n1": "甲", "n2": "甲", "n3": "b", "n4": "b"}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "names no host"),
        ("a: n1\nn2 n3\n", "racks:2 is not a rack with its hosts"),
        ("a: n[1-\n", "its brackets do not match"),
        ("a: n[1-3]\n", "has no rack for n4"),
    ],
)
def test_a_topology_that_would_misplace_a_node_is_refused(tmp_path, text, error):
    (tmp_path / "racks").write_text(text)
    spec = compose([*SSH, f"screen.topology={tmp_path}/racks"])
    with pytest.raises(BadInput, match=error):
        scope_of(spec.screen, spec.cluster, "fp32")


@pytest.mark.parametrize("given", ["n2,n3", "n[2-3]", "[n2,n3]", "FILE"])
def test_excluded_hosts_are_left_out_over_ssh_and_by_slurm(tmp_path, given):
    (file := tmp_path / "bad nodes").write_bytes(b"\xef\xbb\xbfn2 # its fan\r\n\r\nn3\r\n")
    spec = compose([*SSH, f"launcher.exclude={given.replace('FILE', str(file))}"])
    assert (spec.cluster.hosts, spec.cluster.offered_nodes) == (("root@n1", "root@n4"), 2)
    assert "--exclude=n2,n3" in sbatch_options(spec.launcher)


def test_an_empty_list_excludes_nobody(tmp_path):
    (tmp_path / "exclude.txt").touch()
    spec = compose([*SSH, f"launcher.exclude={tmp_path}/exclude.txt"])
    assert (len(spec.cluster.hosts), sbatch_options(spec.launcher)) == (4, ["--exclusive"])


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("launcher.exclude=exclude.txt", "is no file"),
        ("launcher.exclude=n[1-4]", "leaves none of launcher.hosts"),
        ("launcher.exclude=$(id)", "is no host's name"),
        ("screen.only=faulty", "Set screen.previous"),
        ("screen.only=n9", "n9 is not in launcher.hosts"),
        ("screen.previous=nowhere", "is not a run's folder"),
        ("backend=ascend_sim", "has no speed of its own"),
    ],
)
def test_what_cannot_be_screened_is_refused(setting, error):
    def check():
        spec = compose([*SSH, setting])
        return scope_of(spec.screen, spec.cluster, "fp32").cluster.hosts

    with pytest.raises(BadInput, match=error):
        check()
