"""Divides a device's memory between the weights, the work of a step, states and the KV pool.

A server and `stoker plan` both size the pool here. The plan needs no weights and no device.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from ...ipc.errors import StartupError
from ...ipc.memory import MemoryUse, size
from ...ipc.sequences import EngineInfo
from ..cache.spec import STATE_BYTES
from ..hardware import host
from ..models.common.specs import ExpertsSpec
from .checkpoints.checkpoint import WeightCount
from .footprint import weight_bytes, weight_rates
from .host_tier_size import host_tier_bytes
from .placement import RESIDENT, HostShare, WeightPlacement
from .pool_size import PoolSize
from .rank_setup import RankSetup
from .remedies import SHORTEST_PREFILL, remedies

DEFAULT_MEMORY_RATIO = {"cpu": 0.5, "cuda": 0.9}  # a CPU's memory is shared with everything else
LONGEST_PREFILL = {"cpu": 512, "cuda": 16384}
PREFILL_SHARE = 1 / 8  # of the memory that could otherwise hold KV
STATE_SHARE = 1 / 4  # of the same, for the recurrent states of the running sequences
POOL_SHARE = 1 / 3  # of the same, at most, beside an expert cache that takes what it can
SMALLEST_POOL = 256  # tokens; less is only served when --num-tokens asks for it

Stored = Mapping[str, WeightCount]  # a checkpoint's quantised weights, by format


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    """What a back end takes on one rank."""

    page_size: int
    token_bytes: int  # of a page, for each of its tokens
    value_bytes: int  # of a number of KV outside the pool
    bytes_per_weight: float  # unless its format is one of `kept_formats`
    kept_formats: frozenset[str] = frozenset()
    offloads: bool = False  # whether it can leave weights in host memory
    work_bytes: int = 0  # buffers and temporaries, whatever a step holds
    work_bytes_per_token: int = 0  # of a step
    scratch_bytes: int = 0  # more work bytes, if any weight is in one of `kept_formats`
    savings: Mapping[str, Any] = field(default_factory=dict)  # its own settings that save memory


NeedsOf = Callable[[RankSetup], MemoryNeeds]


@dataclass(frozen=True)
class MemoryPlan:
    setup: RankSetup
    needs_of: NeedsOf
    stored: Stored
    needs: MemoryNeeds
    free_bytes: int  # before the weights are loaded
    weight_bytes: int  # on the device
    max_prefill_length: int
    placement: WeightPlacement
    on_host: HostShare
    free_host_bytes: int | None  # for this rank; None: as much as it takes
    unplanned_bytes: int = 0  # that a measurement found to be taken too

    @staticmethod
    def of(
        setup: RankSetup, needs_of: NeedsOf, stored: Stored, free: int, free_host: int | None = None
    ) -> "MemoryPlan":
        needs, config, shard = needs_of(setup), setup.config, setup.shard
        kept = [count for kind, count in stored.items() if kind in needs.kept_formats]
        placement = WeightPlacement.of(setup.settings, config) if needs.offloads else RESIDENT
        rates = weight_rates(config, kept, needs.bytes_per_weight)
        on_host = HostShare.of(placement, config, shard, rates)
        weights = weight_bytes(config, shard, kept, needs.bytes_per_weight)
        weights += setup.table_bytes if setup.device_type == "cpu" else -on_host.num_bytes
        length = setup.settings.max_prefill_length or LONGEST_PREFILL[setup.device_type]
        plan = MemoryPlan(
            setup, needs_of, stored, needs, free, weights, length, placement, on_host, free_host
        )
        while plan._fewer_slots()._prefill_takes_too_much() and (
            shorter := plan.with_shorter_prefill()
        ):
            plan = shorter
        return plan._fewer_slots()

    @property
    def num_slots(self) -> int:
        return self.setup.settings.max_running_requests

    @property
    def state_bytes(self) -> int:
        return self.num_slots * STATE_BYTES * self.setup.kv_layout.state_values

    @property
    def work_bytes(self) -> int:
        planned = self.needs.work_bytes + self._prefill_bytes + self.on_host.staging_bytes
        scratch = self.needs.scratch_bytes if self.stored.keys() & self.needs.kept_formats else 0
        return planned + scratch + self.unplanned_bytes

    @property
    def left_bytes(self) -> int:
        """For the expert cache and the pool."""
        return self.free_bytes - self.weight_bytes - self.work_bytes - self.state_bytes

    @property
    def expert_cache_size(self) -> int:
        """By default, all that the pool can spare."""
        settings, on_host = self.setup.settings, self.on_host
        is_automatic = settings.moe_cache_size is None and settings.moe_strategy == "offload"
        if not (is_automatic and on_host.num_experts):
            return self.asked_cache_size
        room, tokens = self.left_bytes * self.ratio, settings.num_tokens or self.setup.max_context
        pool: float = self._size.wanted(tokens) * self._page_bytes
        if not settings.num_tokens:
            pool = min(
                pool, max(room * POOL_SHARE, self._size.wanted(SMALLEST_POOL) * self._page_bytes)
            )
        return min(max(int(room - pool) // on_host.expert_bytes, 0), on_host.num_experts)

    @property
    def num_pages(self) -> int:
        if not (num_tokens := self._num_tokens):
            return self._share_pages
        is_capped = self.snapshot_pages or self.setup.settings.memory_ratio
        most = self._share_pages if is_capped else self._pool_room // self._page_bytes
        return max(min(self._size.wanted(num_tokens), most), self._size.least(num_tokens))

    @property
    def num_host_pages(self) -> int:
        pool_bytes, free = self.num_pages * self._page_bytes, self.free_host_bytes
        if self.setup.device_type == "cpu":
            spare = self._pool_room - pool_bytes
        else:
            free = host.free_memory() // self.setup.placement.local_count if free is None else free
            spare = free - self.on_host.num_bytes - self.setup.table_bytes
        return host_tier_bytes(self.setup, spare, pool_bytes) // self._page_bytes

    @cached_property
    def snapshot_pages(self) -> int:
        """As many as the rank with the largest share needs."""
        if not self.setup.kv_layout.states:
            return 0
        size, page_size = self.setup.placement.tp_size, self.needs.page_size
        ranks = (self.setup.for_rank(rank, size) for rank in range(size))
        return max(
            -(
                -STATE_BYTES
                * each.kv_layout.state_values
                // (page_size * self.needs_of(each).token_bytes)
            )
            for each in ranks
        )

    @property
    def holds_the_context(self) -> bool:
        return not self.shortfall() and self.holds(self.setup.max_context)

    @property
    def shares_memory(self) -> bool:
        """Whether other replicas use the same memory. `free_bytes` may then be too low."""
        placement = self.setup.placement
        return self.setup.device_type == "cpu" and placement.local_count > placement.tp_size

    @property
    def dequantized_formats(self) -> str:
        return ", ".join(sorted(self.stored.keys() - self.needs.kept_formats))

    @property
    def ratio(self) -> float:
        given = self.setup.settings.memory_ratio
        return given or DEFAULT_MEMORY_RATIO[self.setup.device_type]

    @property
    def asked_cache_size(self) -> int:
        return min(self.setup.settings.moe_cache_size or 0, self.on_host.num_experts)

    def holds(self, num_tokens: int) -> bool:
        most = min(num_tokens, self.setup.max_context, self.setup.settings.num_tokens or num_tokens)
        return self.info_with("", self.num_pages).context_length >= most

    def for_setup(self, setup: RankSetup) -> "MemoryPlan":
        """Another plan for the same card and host."""
        free = self.free_bytes - self.unplanned_bytes
        ranks, own = self.setup.placement.tp_size, self.free_host_bytes
        own = own and own * ranks // setup.placement.tp_size
        return MemoryPlan.of(setup, self.needs_of, self.stored, free, own)

    def with_shorter_prefill(self) -> "MemoryPlan | None":
        """None if the operator chose the length, or it is as short as it goes."""
        length = self.max_prefill_length // 2
        if self.setup.settings.max_prefill_length or length < SHORTEST_PREFILL:
            return None
        return replace(self, max_prefill_length=length)

    def with_slots(self, count: int) -> "MemoryPlan":
        if count == self.num_slots:
            return self
        settings = structs.replace(self.setup.settings, max_running_requests=count)
        setup = replace(self.setup, settings=settings)
        return replace(self, setup=setup, needs=self.needs_of(setup))

    def with_expert_bytes(self, num_bytes: int) -> "MemoryPlan":
        """Once it is known what the largest takes. Layers may differ in their formats."""
        return replace(self, on_host=replace(self.on_host, expert_bytes=num_bytes))

    def measured(self, left_bytes: int) -> "MemoryPlan":
        """Where less was really left for the pool and the expert cache, the measurement counts."""
        missing = self.left_bytes - left_bytes
        if missing < 0 and self.shares_memory:
            return replace(self, free_bytes=self.free_bytes - missing)
        return replace(self, unplanned_bytes=max(missing, 0))

    def shortfall(self) -> str | None:
        """Why the model does not fit, if it does not."""
        return self._host_shortfall() or self._device_shortfall()

    def _host_shortfall(self) -> str | None:
        parts = {
            "the weights": self.on_host.num_bytes,
            "the n-gram embeddings": self.setup.table_bytes,
        }
        needed, free = sum(parts.values()), self.free_host_bytes
        if self.setup.device_type == "cpu" or free is None or needed <= free:
            return None
        what = " and ".join(name for name, num_bytes in parts.items() if num_bytes)
        each = " for each rank" if self.setup.placement.local_count > 1 else ""
        return f"{what} need {size(needed)} of host memory{each}, but {size(free)} are free"

    def _device_shortfall(self) -> str | None:
        num_tokens, left = self._num_tokens, max(self._pool_room, 0)
        if self.weight_bytes > self.free_bytes:
            formats = self.dequantized_formats
            why = f" with those in {formats} dequantised" if formats else ""
            if self.setup.table_bytes and self.setup.device_type == "cpu":
                why += f" ({size(self.setup.table_bytes)} less with --ple-backend disk)"
            return (
                f"the weights need {size(self.weight_bytes)} of {self.setup.device_type} "
                f"memory{why}, but {size(self.free_bytes)} are free"
            )
        taken = f"{size(self.work_bytes + self.state_bytes)} of working memory"
        if self._cache_bytes:
            taken += (
                f", with {size(self._cache_bytes)} for {self.expert_cache_size} cached experts,"
            )
        leaves = (
            f"{size(self.weight_bytes)} of weights and {taken} "
            f"leave {size(left)} of {size(self.free_bytes)}"
        )
        if num_tokens and self.num_pages * self._page_bytes > left:
            most = self._size.most_tokens(left // self._page_bytes)
            needed = size(self.num_pages * self._page_bytes)
            advice = f"; ask for {most} or fewer" if most else ""
            return f"--num-tokens {num_tokens} needs {needed}, but {leaves}{advice}"
        if not num_tokens and self._size.most_tokens(self.num_pages) < SMALLEST_POOL:
            return (
                f"{leaves}, and --memory-ratio {self.ratio} of that holds the KV of fewer than "
                f"{SMALLEST_POOL} tokens"
            )
        return None

    def check(self) -> None:
        if problem := self.shortfall():
            flags = remedies(self, lambda plan: not plan.shortfall())
            cure = f"it fits with {flags}" if flags else "free memory or take a smaller model"
            raise StartupError(f"{problem}; {cure}")

    def info(self, backend: str) -> EngineInfo:
        """Checks the plan, and describes an engine with the pages that every rank has room for."""
        self.check()
        least = self.setup.least_of_ranks
        num_pages = least(self.num_pages)  # so all ranks have loaded
        return self.info_with(backend, num_pages, least(self._once_loaded().num_host_pages))

    def info_with(self, backend: str, num_pages: int, num_host_pages: int = 0) -> EngineInfo:
        setup, page_size = self.setup, self.needs.page_size
        settings, config, layout = setup.settings, setup.config, setup.kv_layout
        info = EngineInfo(
            backend=backend,
            vocab_size=config.vocab_size,
            context_length=setup.max_context,
            num_pages=num_pages,
            page_size=page_size,
            num_slots=self.num_slots,
            max_prefill_length=self.max_prefill_length,
            min_prefill_length=0 if setup.device_type == "cpu" else self.on_host.break_even_tokens,
            kv_dtype="float32" if self.needs.value_bytes == 4 else "bfloat16",
            narrow_kv_dtype=None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
            has_experts=any(isinstance(mlp, ExpertsSpec) for mlp in config.mlps),
            num_host_pages=num_host_pages,
            host_bytes=num_host_pages * self._page_bytes * setup.placement.tp_size,
            kv_values=config.kv_layout.num_values,
            state_values=config.kv_layout.state_values,
            num_window_tables=layout.num_window_tables,
            window=max(filter(None, layout.windowed.windows), default=0),
            snapshot_pages=self.snapshot_pages,
            speculates=settings.speculation == "ngram"
            or (settings.speculation == "auto" and setup.device_type == "cpu"),
            memory=MemoryUse(
                free_bytes=self.free_bytes,
                weight_bytes=self.weight_bytes,
                work_bytes=self.work_bytes,
                state_bytes=self.state_bytes,
                pool_bytes=num_pages * self._page_bytes,
                max_context=setup.max_context,
                host_table_bytes=0 if setup.device_type == "cpu" else setup.table_bytes,
                host_weight_bytes=self.on_host.num_bytes,
                num_host_layers=self.on_host.num_layers,
                num_host_experts=self.on_host.num_experts,
                expert_cache_size=self.expert_cache_size,
                expert_cache_bytes=self._cache_bytes,
            ),
            slowdown=setup.slowdown,
        )
        longest = info.tokens_in(self._size.for_a_sequence(num_pages, self._num_tokens))
        return structs.replace(info, context_length=min(setup.max_context, longest))

    @property
    def _size(self) -> PoolSize:
        return PoolSize(self.setup.kv_layout, self.needs.page_size, self.snapshot_pages)

    @property
    def _page_bytes(self) -> int:
        return self.needs.page_size * self.needs.token_bytes

    @property
    def _cache_bytes(self) -> int:
        return self.expert_cache_size * self.on_host.expert_bytes

    @property
    def _pool_room(self) -> int:
        return self.left_bytes - self._cache_bytes

    @property
    def _spare_bytes(self) -> int:
        """What would be left for the pool if an automatic expert cache gave way."""
        return self.left_bytes - self.asked_cache_size * self.on_host.expert_bytes

    @property
    def _share_pages(self) -> int:
        return max(int(self._pool_room * self.ratio), 0) // self._page_bytes

    @property
    def _num_tokens(self) -> int | None:
        """--num-tokens, unless a --memory-ratio beside it allows fewer."""
        asked, ratio = self.setup.settings.num_tokens, self.setup.settings.memory_ratio
        return None if asked and ratio and self._size.least(asked) > self._share_pages else asked

    @property
    def _prefill_bytes(self) -> int:
        return self.max_prefill_length * self.needs.work_bytes_per_token

    def _once_loaded(self) -> "MemoryPlan":
        """With the host memory that is left to this rank if every replica takes as much."""
        if self.free_host_bytes is None:
            return self
        placement, taken = self.setup.placement, self.on_host.num_bytes + self.setup.table_bytes
        count = placement.local_count
        before = self.free_host_bytes * min(placement.tp_size, count) // count
        return replace(self, free_host_bytes=min(before, host.free_memory() // count + taken))

    def _fewer_slots(self) -> "MemoryPlan":
        """With as many as there is room for states. A pool of a given size leaves them the rest."""
        if not self.state_bytes:
            return self
        room = self._spare_bytes + self.state_bytes
        share = room * self.ratio * STATE_SHARE
        if num_tokens := self.setup.settings.num_tokens:
            least, wanted = self._size.least(num_tokens), self._size.wanted(num_tokens)
            page = self._page_bytes / (self.setup.settings.memory_ratio or 1)  # under its cap
            share = (room - least * page) * self.ratio * STATE_SHARE
            share = max(share, (room - wanted * page) * self.ratio)
        count = int(share * self.num_slots / self.state_bytes)
        return self.with_slots(min(max(count, 1), self.num_slots))

    def _prefill_takes_too_much(self) -> bool:
        share = PREFILL_SHARE * (self._spare_bytes + self._prefill_bytes)
        return self._prefill_bytes > share or self._device_shortfall() is not None
