"""What a server says once it is ready."""

from ..ipc.sequences import EngineInfo
from .settings import ServerSettings


def summarize(settings: ServerSettings, engine: EngineInfo, url: str | None) -> str:
    topology = settings.topology
    sizes = f", {topology.dp_size} replicas" if topology.dp_size > 1 else ""
    sizes += f", split over {topology.tp_size} ranks" if topology.tp_size > 1 else ""
    return (
        f"ready on {url or f'node {topology.node_rank} (HTTP is on node 0)'}: "
        f"{settings.served_model_name}, back end {engine.backend}, "
        f"context {engine.context_length} tokens, "
        f"KV pool {engine.num_pages * engine.page_size} tokens{sizes}"
    )
