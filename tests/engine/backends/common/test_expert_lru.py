from stoker.engine.backends.common.expert_lru import ExpertLru


def missing(lru, first, wanted, admits=True):
    fetches = lru.locate(first, wanted, admits)
    assert len({fetch.place for fetch in fetches}) == len(wanted)
    return [n for n, fetch in zip(wanted, fetches, strict=True) if fetch.is_missing]


def test_the_expert_used_longest_ago_gives_way_whatever_its_layer():
    lru = ExpertLru(3)
    assert missing(lru, 0, [1, 2]) == [1, 2]
    assert missing(lru, 8, [1]) == [1]
    assert missing(lru, 0, [1]) == []
    assert missing(lru, 16, [5]) == [5]
    assert missing(lru, 8, [1]) == []
    assert missing(lru, 0, [1, 2]) == [2]


def test_an_expert_that_is_wanted_now_never_gives_way():
    lru = ExpertLru(2)
    missing(lru, 0, [6, 7])
    assert lru.locate(0, [0, 1, 6], True) == [(1, True), (2 + 1, True), (0, False)]
    assert missing(lru, 0, [0, 1, 6, 7]) == [1, 7]


def test_a_prompt_uses_the_cache_and_leaves_it_as_it_was():
    lru = ExpertLru(2)
    missing(lru, 0, [3]), missing(lru, 0, [4])
    assert missing(lru, 0, [0, 1, 2, 3], admits=False) == [0, 1, 2]
    missing(lru, 0, [5])
    assert missing(lru, 0, [3, 4, 5], admits=False) == [3]


def test_without_a_cache_every_expert_is_staged_each_time():
    lru = ExpertLru(0)
    for _ in range(2):
        assert lru.locate(8, [2, 5], True) == [(2, True), (5, True)]
