"""All that the flags say about one server."""

from dataclasses import dataclass
from pathlib import Path

from ..frontend.http.settings import HttpSettings
from ..ipc.settings import EngineSettings, ReasoningParser, ToolCallParser
from .nodes.topology import Topology


@dataclass(frozen=True, kw_only=True)
class RecoverySettings:
    """All but `max_restarts` are in seconds."""

    stall_timeout: int = 120
    max_restarts: int = 10
    restart_window: int = 600
    drain_timeout: int = 25  # Kubernetes kills after 30


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str
    revision: str | None
    served_model_name: str
    host: str
    port: int
    http: HttpSettings
    recovery: RecoverySettings
    num_tokenizer: int
    gpus: list[int] | None
    topology: Topology
    chat_template: str | None  # Jinja source
    system_prompt: str | None
    tool_call_parser: ToolCallParser
    reasoning_parser: ReasoningParser
    sampling_defaults: dict[str, float]
    num_slots: int
    lists_slots: bool
    slot_folder: Path | None
    engine: EngineSettings  # its model_path is filled in once the model is found
