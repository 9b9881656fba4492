"""The model that a back end is asked to run, with the sizes that follow from the settings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..ipc.errors import StartupError
from ..ipc.sequences import EngineInfo
from ..ipc.settings import EngineSettings, Placement
from . import host
from .device import DeviceType
from .models.config import ModelConfig
from .models.families import ARCHITECTURES
from .models.layers import Layers, X
from .weights.builder import Builder, Report
from .weights.checkpoint import Checkpoint
from .weights.footprint import CPU_KINDS, INT8_BYTES, weight_bytes
from .weights.shard import Shard, shard_of
from .weights.source import config_at, open_checkpoint

if TYPE_CHECKING:
    import torch

DEFAULT_MEMORY_RATIO = {"cpu": 0.5, "cuda": 0.9}  # a CPU's memory is shared with everything else
DEFAULT_PREFILL_LENGTH = {"cpu": 512, "cuda": 16384}
SMALLEST_POOL = 256  # tokens; less is only served when --num-tokens asks for it

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    placement: Placement
    device_type: DeviceType
    config: ModelConfig
    shard: Shard
    report: Report

    @staticmethod
    def read(
        settings: EngineSettings, placement: Placement, device: DeviceType, report: Report
    ) -> "Blueprint":
        config = config_at(Path(settings.model_path))
        shard = shard_of(config, placement.rank, placement.tp_size)
        return Blueprint(settings, placement, device, config, shard, report)

    @property
    def device(self) -> "torch.device":
        import torch

        if self.device_type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", self.placement.local_index)

    @property
    def max_context(self) -> int:
        return self.settings.max_seq_len_override or self.config.max_position_embeddings

    @property
    def max_prefill_length(self) -> int:
        return self.settings.max_prefill_length or DEFAULT_PREFILL_LENGTH[self.device_type]

    @property
    def threads(self) -> int:
        return self.settings.threads or max(host.usable_cores() // self.placement.local_count, 1)

    def free_memory(self) -> int:
        """Bytes of the device that this process may still take."""
        if self.device_type == "cuda":
            import torch

            return torch.cuda.mem_get_info(self.device)[0]
        return host.free_memory() // self.placement.local_count

    def with_device_bytes(self, info: EngineInfo) -> EngineInfo:
        """Once all is loaded. The ranks hold equal shares, near enough."""
        if self.device_type != "cuda":
            return info
        import torch

        return replace(info, device_bytes=torch.cuda.memory_reserved() * self.placement.tp_size)

    def least_of_ranks(self, value: int) -> int:
        if self.placement.tp_size == 1:
            return value
        from .collectives import smallest

        return smallest(value)

    def build(self, backend: Layers[X], bytes_per_weight: int) -> Callable[[], X]:
        """Load this rank's weights into `backend`. Returns the forward pass."""
        checkpoint = open_checkpoint(self.settings, self.config)
        if checkpoint.quantized and self.settings.quantization != "none":
            types = ", ".join(sorted(checkpoint.quantized))
            raise StartupError(
                f"--quantization {self.settings.quantization} is for unquantised weights, but "
                f"{self.settings.model_path} is in {types} already"
            )
        self._check_room(checkpoint, bytes_per_weight)
        builder = Builder(self.config, checkpoint, backend, self.shard, self.report)
        return ARCHITECTURES[self.config.model_type](builder)

    def size_pool(
        self,
        backend: str,
        page_size: int,
        bytes_per_value: int,
        free: int,
        head_bytes: int | None = None,
    ) -> EngineInfo:
        """Fit the KV pool into the `free` bytes that the loaded model leaves, on every rank.

        `head_bytes`, of one head's key or value, is for a back end that pads or quantises them.
        """
        settings, config = self.settings, self.config
        head_bytes = head_bytes or config.head_dim * bytes_per_value
        token_bytes = config.num_hidden_layers * 2 * len(self.shard.kv_heads) * head_bytes
        num_pages = self.least_of_ranks(self._count_pages(page_size, token_bytes, free))
        return EngineInfo(
            backend=backend,
            vocab_size=config.vocab_size,
            context_length=min(self.max_context, num_pages * page_size),
            num_pages=num_pages,
            page_size=page_size,
            num_slots=settings.max_running_requests,
            max_prefill_length=self.max_prefill_length,
            kv_dtype="float32" if bytes_per_value == 4 else "bfloat16",
            narrow_kv_dtype=None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
            has_experts=bool(config.mixture and config.mixture.layers),
            kv_values=config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim,
            speculates=settings.speculation == "ngram"
            or (settings.speculation == "auto" and self.device_type == "cpu"),
        )

    def _count_pages(self, page_size: int, token_bytes: int, free: int) -> int:
        page_bytes = page_size * token_bytes
        if num_tokens := self.settings.num_tokens:
            num_pages = -(-num_tokens // page_size)
            if num_pages * page_bytes > free:
                raise StartupError(
                    f"--num-tokens {num_tokens} needs {_size(num_pages * page_bytes)}, "
                    f"but the model leaves {_size(free)} free; "
                    f"ask for {max(free, 0) // page_bytes * page_size} or fewer"
                )
            return num_pages
        ratio = self.settings.memory_ratio or DEFAULT_MEMORY_RATIO[self.device_type]
        num_pages = int(free * ratio) // page_bytes
        if num_pages * page_size < SMALLEST_POOL:
            raise StartupError(
                f"the model leaves {_size(free)} free, and --memory-ratio {ratio} of that "
                f"holds the KV of fewer than {SMALLEST_POOL} tokens; raise it or free memory"
            )
        return num_pages

    def _check_room(self, checkpoint: Checkpoint, bytes_per_weight: int) -> None:
        is_native = self.device_type == "cpu" and self.settings.backend != "reference"
        stored = checkpoint.quantized
        expanded = sorted(stored.keys() - CPU_KINDS if is_native else stored)
        kept = [tally for kind, tally in stored.items() if kind not in expanded]
        dense_bytes = INT8_BYTES if self.settings.quantization == "int8" else bytes_per_weight
        needed, free = weight_bytes(self.config, self.shard, kept, dense_bytes), self.free_memory()
        kinds = ", ".join(expanded)
        if needed > free:
            why = f" with those in {kinds} dequantised" if expanded else ""
            raise StartupError(
                f"the weights need {_size(needed)} of {self.device_type} memory{why}, but "
                f"{_size(free)} are free; free some memory or choose a smaller model"
            )
        if expanded and self.placement.rank == 0:
            log.warning(
                "WARNING: dequantising the %s weights, so that the model takes %s: "
                "only the cpu back end keeps weights quantised, and only %s",
                kinds,
                _size(needed),
                ", ".join(sorted(CPU_KINDS)),
            )


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"
