import gc

from stoker.frontend.http.garbage import space_full_collections


def full_collections_while_growing(num_requests):
    gc.collect()
    space_full_collections(num_requests)
    before = gc.get_stats()[2]["collections"]
    held = [[] for _ in range(600_000)]
    del held
    return gc.get_stats()[2]["collections"] - before


def test_full_collections_wait_while_many_requests_are_open():
    gc.freeze()  # as in a server
    assert [full_collections_while_growing(count) > 0 for count in (1000, 0)] == [False, True]
