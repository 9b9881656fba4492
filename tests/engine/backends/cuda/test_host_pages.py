"""The round trips of `test_runner.py` and `test_families.py` go by the host tier too."""

import pytest
import torch

from stoker.engine.step import Chunk, PageUpdate, StepPlan
from stoker.ipc.errors import StartupError
from tests.engine.backends.cuda.test_families import HYBRID, SMALL, WINDOW
from tests.engine.cache.tiers.host.test_tier import evict_all
from tests.support.fake_model import engine_info
from tests.support.harness import Harness, text

INFO = engine_info(num_pages=8, page_size=16, num_slots=2, num_host_pages=7)


@pytest.fixture
def module(gpu, monkeypatch):
    from stoker.engine.backends.cuda import host_pages

    monkeypatch.setattr(host_pages, "SLAB_BYTES", 3 * 16)  # three pages
    return host_pages


def start(module):
    from stoker.engine.backends.common.batch import PageTable

    pool, table = torch.arange(9, dtype=torch.int32).repeat(4, 1).T.contiguous(), PageTable(INFO)
    host = module.HostPages(INFO, pool, [table])
    host.start(StepPlan(host_saves=[(page, 8 + page) for page in range(7)]))
    host.join()
    pool[:] = -1
    return host, pool, table


def test_only_the_copies_that_a_step_needs_come_before_it(module):
    host, pool, table = start(module)
    plan = StepPlan(
        page_updates=[PageUpdate(0, 0, [0, 1, 2]), PageUpdate(1, 0, [3, 4])],
        host_loads=[(8 + page, page) for page in range(7)],
        page_copies=[(5, 7)],
        decode_slots=[0],
        decode_positions=[16],
        chunks=[Chunk(1, 0, [0] * 16, False)],
    )
    table.update(plan)
    host.start(plan)
    assert pool[:7, 0].tolist() == [0, 1, -1, 3, -1, 5, -1]
    host.join()
    assert pool[:7, 0].tolist() == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("qwen3_5_text", HYBRID),
        ("gemma3_text", WINDOW | {"num_hidden_layers": 3, "sliding_window_pattern": 3}),
    ],
    ids=["plain", "state", "windows"],
)
def test_a_reply_from_host_memory_is_that_from_the_pool(load, rank_setup, family, config):
    harness = Harness(load(rank_setup(family, SMALL | config, max_running_requests=1)))
    _, from_pool = (harness.ask(text(40, 0), 2, logprobs=2, seed=1) for _ in range(2))
    evict_all(harness)
    harness.ask(text(20, 1), 2)  # which overwrites some of the pages as they are copied
    assert harness.ask(text(40, 0), 2, logprobs=2, seed=1) == from_pool
    assert harness.engine.status().num_host_restored_tokens == 39


def test_memory_that_cannot_be_pinned_still_serves(module, monkeypatch, caplog):
    sizes = []

    def pinned_bytes(num_bytes, device):
        sizes.append(num_bytes)
        if len(sizes) == 2:
            raise StartupError("no more")
        return torch.empty(num_bytes, dtype=torch.uint8)

    monkeypatch.setattr(module, "pinned_bytes", pinned_bytes)
    host, _, _ = start(module)
    assert host.gathered([14, 0, 8, 12])[:, 0].tolist() == [6, -1, 0, 4]
    assert sizes == [48, 48]
    assert caplog.text.count("can be pinned") == 1
