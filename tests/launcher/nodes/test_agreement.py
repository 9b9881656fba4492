from stoker.hub.snapshot import snapshot_files
from stoker.ipc.settings import EngineSettings
from stoker.launcher.nodes.agreement import disagreement, shared_settings
from stoker.launcher.topology import Topology


def test_nodes_compare_every_part_of_a_gguf_model_whatever_its_name(tmp_path):
    def shared(name, *parts):
        for number, data in enumerate(parts, 1):
            (path := tmp_path / f"{name}-{number:05}-of-00002.gguf").write_bytes(data)
        engine = snapshot_files(EngineSettings(model_path=str(path)), tmp_path / "held")
        return shared_settings(engine, Topology())

    ours = shared("a", b"one", b"two")
    assert disagreement(ours, shared("b", b"one", b"two"), 1) is None
    assert "the model's weights" in disagreement(ours, shared("c", b"one", b"other"), 1)
