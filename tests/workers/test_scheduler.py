import pytest

from stoker.ipc.settings import EngineSettings
from stoker.launcher.topology import Topology
from stoker.workers.scheduler import open_disk
from tests.support.fake_model import kv_identity


@pytest.mark.parametrize(("nnodes", "tp_size"), [(1, 1), (1, 2), (2, 2), (2, 4)])
def test_replicas_split_the_disk_limit_and_keep_their_own_blocks(tmp_path, nnodes, tp_size):
    address = ("node-0", 1) if nnodes > 1 else None
    topology = Topology(nnodes=nnodes, tp_size=tp_size, dp_size=2, dist_init_addr=address)
    settings = EngineSettings(model_path="", cache_dir=str(tmp_path), cache_disk_gb=2)
    block = tmp_path / kv_identity().folder_name / "replica-1" / f"{'0' * 64}.safetensors"
    block.parent.mkdir(parents=True)
    block.touch()

    leaders = [role.placement for role in topology.roles(0) if role.placement.rank == 0]
    disks = [open_disk(settings, placement, kv_identity()) for placement in leaders]
    assert [disk.max_bytes for disk in disks] == [10**9, 10**9]
    assert block.exists()
