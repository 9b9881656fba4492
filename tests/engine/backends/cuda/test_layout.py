"""Which pages each row reads. None of this needs a kernel."""

import random

import numpy as np
import pytest

from stoker.engine.backends.common.batch import PageTable
from stoker.engine.backends.cuda.attention import sharing
from stoker.engine.backends.cuda.attention.layout import BatchLayout
from stoker.engine.backends.cuda.heads import Heads
from stoker.engine.backends.cuda.sizes import most_split_rows
from stoker.engine.cache.spec import CacheSpec
from stoker.engine.step import Chunk, PageUpdate, StepPlan
from stoker.ipc.sequences import EngineInfo

PAGE = 16
SPLIT_ROWS = most_split_rows(Heads(8, CacheSpec(8, 64)), num_sms=132)


def decoding(page_lists, offset=3):
    """A step in which each sequence stands within its last page."""
    info = EngineInfo(
        backend="",
        vocab_size=1,
        context_length=4096 * PAGE,
        num_pages=10**6,
        page_size=PAGE,
        num_slots=len(page_lists) + 1,
        max_prefill_length=1,
    )
    plan = StepPlan(
        page_updates=[PageUpdate(slot, 0, pages) for slot, pages in enumerate(page_lists)],
        decode_slots=list(range(len(page_lists))),
        decode_positions=[(len(pages) - 1) * PAGE + offset for pages in page_lists],
    )
    table = PageTable(info)
    table.update(plan)
    return plan, table


def groups(page_lists, split_rows=SPLIT_ROWS):
    plan, table = decoding(page_lists)
    slots, positions = np.array(plan.decode_slots), np.array(plan.decode_positions)
    found = sharing.find_groups(table, slots, positions, split_rows)
    return [(group.members.tolist(), group.num_pages) for group in found]


def run(first, count):
    return list(range(first, first + count))


def test_users_of_one_long_prompt_share_all_its_pages():
    assert groups([[*run(1, 700), 5000 + user] for user in range(3)]) == [([0, 1, 2], 700)]


def test_sharing_that_saves_little_is_not_used():
    assert groups([run(1, 20) + run(1000 * user, 900) for user in (1, 2, 3)]) == []


def test_long_documents_win_over_the_system_prompt_before_them():
    tables = [[*run(1, 20), *run(1000 * (1 + user % 2), 600), 5000 + user] for user in range(4)]
    assert groups(tables) == [([0, 2], 620), ([1, 3], 620)]


def crowd(count, pages=32):
    return [run(100_000 + pages * user, pages) for user in range(count)]


def test_a_long_sequence_in_a_large_batch_is_a_group_of_its_own():
    assert groups([*crowd(40), run(1, 4000)]) == [([40], 3999)]
    assert groups([*crowd(8), run(1, 4000)]) == []  # FlashInfer splits it


@pytest.mark.parametrize(
    ("num_sms", "kv_heads", "rows", "padding", "is_grouped"),
    [(132, 32, 8, 0, False), (132, 32, 9, 0, True), (132, 16, 9, 7, False), (108, 16, 9, 7, True)],
)
def test_many_kv_heads_fill_the_card_with_a_small_batch(
    num_sms, kv_heads, rows, padding, is_grouped
):
    plan, table = decoding([*crowd(rows - 1), run(1, 4000)])
    split_rows = most_split_rows(Heads(32, CacheSpec(kv_heads, 64)), num_sms)
    layout = BatchLayout.of(plan, [table], [rows] * padding, frozenset({None}), split_rows)
    assert (layout.shared is not None) == is_grouped


def test_sequences_that_fill_the_card_together_are_not_split():
    assert groups(crowd(20, pages=4000)) == []


def test_a_long_sequence_leaves_the_group_whose_prefix_it_shares():
    tables = [run(1, 100) + own for own in [*crowd(20), run(1000, 3000)]]
    assert groups(tables) == [(list(range(20)), 100), ([20], 3099)]


@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_exactly_its_own_tokens(seed, monkeypatch):
    monkeypatch.setattr(sharing, "MIN_SAVED_TOKENS", 1)
    monkeypatch.setattr(sharing, "MIN_LONG_TOKENS", 16)
    monkeypatch.setattr(sharing, "UNSPLIT_SHARE", 1 / 30)
    rng, page_lists = random.Random(seed), []
    for user in range(1, rng.randint(2, 60)):
        parent = rng.choice([[]] * 9 + page_lists[:12])[:-1]
        pages = parent[: rng.randint(0, 90)] + run(1000 * user, rng.randint(1, 40))
        if rng.random() < 0.1:  # a copy of its own, in the middle of shared pages
            pages[rng.randrange(len(pages))] = 1000 * user + 999
        page_lists.append(pages)
    plan, table = decoding(page_lists, offset=rng.choice([0, PAGE - 1]))
    layout = BatchLayout.of(plan, [table], [len(page_lists)] * 2, frozenset({None}), SPLIT_ROWS)

    pages, lengths = ([[] for _ in layout.batch.tokens] for _ in range(2))
    for reads in filter(None, [layout.shared, layout.decodes]):
        runs = np.split(reads.pages(table), (-(-reads.num_tokens // PAGE)).cumsum()[:-1])
        for row, index in enumerate(np.arange(len(runs)).repeat(reads.num_rows)):
            pages[row] += runs[index].tolist()
            lengths[row].append(reads.num_tokens[index])
    assert sorted(layout.order) == plan.decode_slots
    assert pages == [page_lists[slot] for slot in layout.order] + [[0], [0]]
    ends = [plan.decode_positions[slot] + 1 for slot in layout.order]
    assert list(map(sum, lengths)) == [*ends, 1, 1]


@pytest.mark.parametrize(("window", "first"), [(1, 3), (4, 3), (5, 2), (20, 2), (21, 1), (99, 0)])
def test_a_window_reads_from_the_page_of_its_first_key(window, first):
    plan, table = decoding([run(10, 4)])
    layout = BatchLayout.of(plan, [table], [], frozenset({window}), SPLIT_ROWS)
    assert layout.decodes is None
    assert layout.recent_decodes.pages(table).tolist() == run(10, 4)[first:]
    assert layout.recent_decodes.num_tokens.tolist() == [(3 - first) * PAGE + 4]


@pytest.mark.parametrize(("start", "first"), [(3, 0), (34, 0), (35, 1)])
def test_a_chunk_reads_from_the_window_of_its_first_row(start, first):
    _, table = decoding([run(10, 4)])
    plan = StepPlan(chunks=[Chunk(0, start, [0] * (60 - start), True)])
    layout = BatchLayout.of(plan, [table], [], frozenset({20}), SPLIT_ROWS)
    assert layout.recent_chunks.pages(table).tolist() == run(10, 4)[first:]
    assert layout.recent_chunks.num_tokens.tolist() == [60 - first * PAGE]
