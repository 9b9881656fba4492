"""What a sequence may take from the cache and leave in it."""

import pytest

from tests.support.harness import Harness, text

pytestmark = pytest.mark.parametrize("page_size", [1, 16])


def cached(harness, prompt, **options):
    return harness.ask(prompt, cache=options).num_cached_tokens


def test_namespaces_share_nothing_even_while_computing(page_size):
    harness = Harness(page_size=page_size)
    replies = [harness.submit(text(70, 0), cache={"namespace": name}) for name in ("", "a", "b")]
    harness.finish()
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 0]
    assert [cached(harness, text(70, 0), namespace=name) for name in ("a", "c")] == [69, 0]


def test_namespaces_share_nothing_on_disk(page_size, tmp_path):
    first = Harness(page_size=page_size, folder=tmp_path)
    cached(first, text(70, 0), namespace="secret key")
    first.pin("rules", text(70, 1), namespace="secret key")
    first.shut_down()
    second = Harness(page_size=page_size, folder=tmp_path)
    assert [cached(second, text(70, seed)) for seed in (0, 1)] == [0, 0]
    assert not second.pins()
    assert cached(second, text(70, 0), namespace="secret key") == 69
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_namespaces_share_the_system_prompt_to_the_token_and_no_further(page_size):
    system = text(70, 0)
    harness = Harness(page_size=page_size, system_prompt=system)
    for name in ("a", "b", "system"):
        assert cached(harness, system + text(30, 1), namespace=name) == 70
        assert cached(harness, system + text(30, 1), namespace=name) == 99
        assert cached(harness, system[:37] + text(30, 2), namespace=name) == 37
    harness.check_replies()


def test_a_namespace_with_nothing_cached_is_forgotten(page_size):
    harness = Harness(page_size=page_size, num_pages=64 // page_size)
    for number in range(30):
        cached(harness, text(28, 0), namespace=str(number))
    assert len(harness.pool.roots) <= 3


def test_a_sequence_that_reads_no_cache_computes_the_system_prompt_too(page_size):
    harness = Harness(page_size=page_size, system_prompt=text(40, 0))
    cached(harness, text(70, 0))
    assert cached(harness, text(70, 0), read=False) == 0
    harness.check_replies()


@pytest.mark.parametrize("limit", [0, 1, 16, 37, 70])
def test_only_the_leading_tokens_are_stored_in_any_tier(page_size, limit, tmp_path):
    harness = Harness(page_size=page_size, folder=tmp_path)
    history = text(70, 0) + harness.ask(text(70, 0), 30, cache={"max_stored_tokens": limit}).tokens
    assert harness.pool.num_cached == -(-limit // page_size)
    assert cached(harness, history, max_stored_tokens=0) == limit
    harness.shut_down()
    assert cached(Harness(folder=tmp_path), history) == (limit if limit >= 16 else 0)


def test_what_is_not_stored_is_not_seen_while_it_runs(page_size):
    harness = Harness(page_size=page_size)
    harness.submit(text(70, 0), 100, cache={"max_stored_tokens": 20})
    harness.step(30)
    assert cached(harness, text(70, 0)) == 20


def test_a_limit_on_storing_is_none_on_reading(page_size):
    harness = Harness(page_size=page_size)
    cached(harness, text(70, 0))
    assert [cached(harness, text(70, 0), max_stored_tokens=5) for _ in range(2)] == [69, 69]
