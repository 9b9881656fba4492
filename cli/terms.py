"""What the launchers of one server must agree on."""

import hashlib
from importlib import metadata
from pathlib import Path

from msgspec.structs import asdict

from ..ipc.errors import StartupError
from ..ipc.paths import gguf_parts
from ..ipc.settings import EngineSettings
from .topology import Topology

Terms = dict[str, str]  # by the name that an operator knows each by

EACH_NODES_OWN = ("model_path", "threads", "memory_ratio", "cache_dir", "cache_disk_gb")
NUM_SAMPLES = 64
SAMPLE_BYTES = 4096


def read_terms(engine: EngineSettings, topology: Topology) -> Terms:
    flags = {"nnodes": topology.nnodes, "tp_size": topology.tp_size, "dp_size": topology.dp_size}
    flags |= {name: value for name, value in asdict(engine).items() if name not in EACH_NODES_OWN}
    model = Path(engine.model_path)
    if model.is_file():
        weights = [model.with_name(name) for name in gguf_parts(model.name)]
        config = weights[0]
    else:
        weights, config = sorted(model.glob("model*.safetensors")), model / "config.json"
    return {
        "Stoker's version": _version(),
        **{
            f"--{name.replace('_', '-')}": "unset" if value is None else str(value)
            for name, value in flags.items()
        },
        "the model's format": "GGUF" if model.is_file() else "safetensors",
        f"the model's {'GGUF file' if model.is_file() else 'config.json'}": _fingerprint([config]),
        "the model's weights": _fingerprint([] if engine.dummy_weight else weights),
    }


def disagreement(ours: Terms, theirs: Terms, node: int) -> str | None:
    """Between node 0, whose terms are `ours`, and another."""
    for name, value in ours.items():
        if (other := theirs.get(name)) != value:
            return f"the nodes disagree on {name}: {value} on node 0, {other} on node {node}"
    return None


def _version() -> str:
    try:
        return metadata.version("stoker")
    except metadata.PackageNotFoundError:
        return "a checkout"


def _fingerprint(paths: list[Path]) -> str:
    """Samples tell a model from its fine-tunes without reading gigabytes. Small files are whole."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // NUM_SAMPLES, SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(SAMPLE_BYTES))
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()[:12]
