"""What test_real_extra.py runs where the `cuda` extra is installed."""

import json
import random
import sys
from collections import Counter, namedtuple
from functools import partial
from itertools import count, islice, product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from stoker.engine.backends.common.batch import PageTable
from stoker.engine.backends.cuda.attention.inputs import Inputs
from stoker.engine.backends.cuda.attention.layout import BatchLayout
from stoker.engine.backends.cuda.attention.sharing import PrefixGroup
from stoker.engine.backends.cuda.dtypes import FP8, Dtypes
from stoker.engine.backends.cuda.heads import Heads
from stoker.engine.backends.cuda.sizes import most_split_rows
from stoker.engine.backends.cuda.startup.modules import build_modules
from stoker.engine.backends.cuda.startup.toolchain import prepare_toolchain
from stoker.engine.cache.spec import CacheSpec
from stoker.engine.step import Chunk, PageUpdate, StepPlan
from stoker.ipc.sequences import EngineInfo

BF16 = torch.bfloat16
SLOTS, WINDOW = 256, 1024
INFO = EngineInfo(
    backend="",
    vocab_size=1,
    context_length=2**17,
    num_pages=2**22,
    page_size=16,
    num_slots=SLOTS,
    max_prefill_length=16384,
)

# FlashInfer's PrefillPlanInfo. A graph keeps these; most are offsets into the schedule's buffer.
Launch = namedtuple(
    "Launch",
    "blocks rows _1 tile runs tiles parts _2 _3 part_size _4 _5 valid _6 split",
    rename=True,
)


def build(capability, head_dim, kv_dtype, windows, score_cap):
    prepare_toolchain(tuple(capability))
    from flashinfer.jit.core import jit_spec_registry

    dtypes = Dtypes(BF16, FP8 if kv_dtype == "fp8" else BF16)
    kinds = [(Heads(8, CacheSpec(8, head_dim, window), score_cap), dtypes) for window in windows]
    progress = []
    build_modules(kinds, ["silu", "gelu_tanh"], lambda _, done, __: progress.append(done))
    specs = jit_spec_registry.get_all_specs().values()
    libraries = [str(spec.get_library_path()) for spec in specs if spec.is_compiled]
    return {"libraries": libraries, "progress": progress}


def plan(shape, num_sms):
    """Plans steps of real sizes with the compiled planner, and checks each schedule."""
    prepare_toolchain((9, 0))
    from stoker.engine.backends.cuda.attention.paged import PagedAttention

    empty, card = torch.empty, SimpleNamespace(multi_processor_count=num_sms, major=9, minor=0)
    torch.empty = lambda *size, pin_memory=False, **options: empty(*size, **options)
    torch.cuda.Event = mock.Mock()
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    windows = frozenset({None, WINDOW})
    kinds = [Heads(shape[0], CacheSpec(*shape[1:], window)) for window in windows]
    inputs, rng = Inputs(INFO, windows, torch.device("cpu")), random.Random(0)
    attention, captured, levels = (
        PagedAttention(kinds, Dtypes(BF16, BF16), inputs, SLOTS),
        {},
        set(),
    )
    split_rows = most_split_rows(kinds[0], num_sms)

    def run(layout, for_graph):
        """Returns the most parts into which a prefix of the cascade is split."""
        inputs.send(layout)
        attention.plan(layout, for_graph=for_graph)
        size, most_parts = layout.batch.num_decodes if for_graph else None, 0
        for key, ours in attention._wrappers.items():
            if key.graph_size == size and (reads := getattr(layout, key.level)):
                launch = Launch(*ours._wrapper._plan_info)
                assert not size or captured.setdefault(key, launch) == launch, key
                schedule = ours._wrapper._int_workspace_buffer.numpy()
                parts = _check_schedule(launch, schedule, reads, key.heads)
                most_parts = max(most_parts, parts * (key.level == "shared"))
                levels.add(key.level)
        return most_parts

    for size in (1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 256):
        step, table = _step(rng, [17] * size, prefixes=0)
        groups = [PrefixGroup(np.arange(size), 1)] * (size > 1)
        run(
            BatchLayout.grouped(step, [table], [], windows, groups), for_graph=True
        )  # as at capture
        for prefixes, longest in product((0, 1, 3, 12), (40, 3000, 120_000)):
            real = rng.randint(size // 2 + 1, size)
            lengths = [int(longest ** rng.random()) + 1 for _ in range(real)]
            step, table = _step(rng, lengths, prefixes)
            run(
                BatchLayout.of(step, [table], [0] * (size - real), windows, split_rows),
                for_graph=True,
            )
            if real < SLOTS:
                rows = rng.choice((1, 128, 16384))
                step.chunks = [Chunk(real, rng.choice((0, 32768)), [0] * rows, True)]
            run(BatchLayout.of(step, [table], [], windows, split_rows), for_graph=False)
    step, table = _step(rng, [100_000, *[500] * 63], prefixes=0)
    parts = run(BatchLayout.of(step, [table], [], windows, split_rows), for_graph=True)
    return {"levels": sorted(levels), "parts_of_a_long_row": parts}


def _step(rng, lengths, prefixes):
    """Decodes with `lengths` tokens of their own, after one of so many shared prefixes."""
    take = partial(islice, count())
    shared = [list(take(rng.randint(20, 500))) for _ in range(prefixes)] or [[]]
    step, table = StepPlan(), PageTable(INFO)
    for slot, length in enumerate(lengths):
        prefix = rng.choice(shared)
        step.page_updates.append(PageUpdate(slot, 0, [*prefix, *take(-(-length // 16))]))
        step.decode_slots.append(slot)
        step.decode_positions.append(16 * len(prefix) + length - 1)
    table.update(step)
    return step, table


def _check_schedule(launch, schedule, reads, heads):
    """Each tile of each run's queries must meet each part of its keys once. Returns most parts."""

    def ints(offset, count=launch.blocks):
        return schedule[offset:][: 4 * count].view(np.int32)

    live = schedule[launch.valid :][: launch.blocks].view(bool) if launch.split else slice(None)
    columns = (ints(at)[live].tolist() for at in (launch.runs, launch.tiles, launch.parts))
    tiles = -(-reads.num_rows * (heads.count // heads.cache.num_kv_heads) // launch.tile)
    window = heads.cache.window
    keys = np.minimum(reads.num_tokens, window + launch.tile - 1) if window else reads.num_tokens
    parts = -(-keys // ints(launch.part_size, 1)[0]) if launch.split else np.ones_like(keys)
    expected = [
        (run, *block)
        for run in range(len(tiles))
        for block in product(range(tiles[run]), range(parts[run]))
    ]
    assert Counter(zip(*columns, strict=True)) == Counter(expected)
    return int(parts.max())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
