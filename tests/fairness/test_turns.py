from stoker.fairness.turns import FairQueue


def queue_of(**counts):
    queue = FairQueue()
    for party, count in counts.items():
        for job in range(count):
            queue.add(party, job)
    return queue


def serve(queue, count, **costs):
    return "".join(queue.pop(costs.get(queue.peek()[0], 1))[0] for _ in range(count))


def test_parties_get_equal_time_whatever_their_jobs_cost():
    order = serve(queue_of(a=50, b=50), 20, a=4)
    assert (order.count("a"), order.count("b")) == (4, 16)


def test_a_newcomer_goes_next_but_has_no_credit_for_its_absence():
    queue = queue_of(a=100)
    serve(queue, 50)
    for job in range(10):
        queue.add("b", job)
    assert serve(queue, 6) == "bababa"


def test_a_job_that_took_longer_than_guessed_is_paid_for_afterwards():
    queue = queue_of(a=5, b=5)
    assert serve(queue, 1) == "a"
    queue.turns.charge("a", 2)
    assert serve(queue, 4) == "bbba"


def test_jobs_keep_their_order_and_can_be_withdrawn():
    queue = queue_of(a=3, b=1)
    queue.remove("a", 1)
    queue.remove("b", 0)
    assert [queue.pop(1), queue.pop(1)] == [("a", 0), ("a", 2)]
    assert not queue
