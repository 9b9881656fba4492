"""Requests and their replies count against one budget, which tenants share."""

import random
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from stoker.frontend.client.budget import Account, MemoryBudget
from stoker.frontend.client.footprint import least_reply_bytes, prompts_bytes
from stoker.frontend.client.generation import Generation
from stoker.frontend.client.request import Options
from stoker.frontend.errors import ApiError
from stoker.frontend.limits import MAX_REQUEST_BYTES, MIN_BUDGET_BYTES
from stoker.frontend.rooms import Holder
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from tests.support.crashing import REQUEST, in_loop

MIB = 2**20


def take(budget, tenant, num_bytes):
    account = Account(budget, Holder(tenant, Mock()))
    account.take(num_bytes)
    return account


def refusal(*arguments):
    with pytest.raises(ApiError) as caught:
        take(*arguments)
    return caught.value


def test_what_can_never_fit_gets_a_400_and_what_does_not_fit_now_a_429():
    budget = MemoryBudget(80 * MIB)
    never = refusal(budget, "a", 71 * MIB)
    assert (never.status, str(70 * MIB) in str(never)) == (400, True)
    first = take(budget, "a", 70 * MIB)
    not_now = refusal(budget, "a", 2 * MIB)
    assert (not_now.status, str(80 * MIB) in str(not_now)) == (429, True)
    for _ in range(10):
        take(budget, "a", MIB)
    assert refusal(budget, "a", 1).status == 429
    first.holder.leave()
    take(budget, "a", 2 * MIB)


def test_the_tenant_that_holds_most_loses_its_largest_request_and_learns_nothing():
    budget = MemoryBudget(80 * MIB)
    held = [take(budget, "a", size * MIB) for size in (20, 40, 10)]
    own = str(refusal(budget, "a", 30 * MIB))
    take(budget, "b", 30 * MIB)
    assert [str(each.holder.error) for each in held] == ["None", own, "None"]
    assert str(refusal(budget, "b", 30 * MIB)) == own


def test_a_reply_that_grows_evicts_a_larger_one_of_its_tenant_or_else_itself():
    budget = MemoryBudget(80 * MIB)
    large, small, third = (take(budget, "a", size * MIB) for size in (40, 10, 20))
    small.adjust(MIB)
    assert (large.holder.error.status, small.holder.error) == (429, None)
    third.adjust(45 * MIB)
    assert (third.holder.error.status, small.holder.error) == (429, None)
    assert budget.room.shares.total == 11 * MIB


def test_the_total_stays_within_the_budget():
    rng, budget, accounts = random.Random(0), MemoryBudget(80 * MIB), []
    for _ in range(2000):
        accounts.append(Account(budget, Holder(rng.choice("aaabc"), Mock())))
        rng.choice(accounts[-30:]).adjust(rng.choice([MIB // 2, MIB, 9 * MIB]))
        assert budget.room.shares.total <= 80 * MIB
    for account in accounts:
        account.holder.leave()
    assert not budget.room.shares


def test_hundreds_of_ordinary_requests_on_a_long_context_fit():
    def size(num_tokens, n):
        first = Generate(id=0, prompt=[1] * num_tokens, max_tokens=2**18, sampling=Sampling())
        messages = [replace(first, sampling=Sampling(choice=i, logprobs=20)) for i in range(n)]
        return prompts_bytes(messages, 256) + least_reply_bytes(messages, Options(), False)

    assert 500 * size(32_000, 1) < MIN_BUDGET_BYTES * 7 / 8
    assert size(128_000, 128) < MAX_REQUEST_BYTES


@pytest.mark.parametrize(("is_streamed", "is_read"), [(True, True), (True, False), (False, True)])
@in_loop
async def test_a_reply_counts_for_as_long_as_it_is_held(is_streamed, is_read):
    account = take(MemoryBudget(4 * MIB), "a", 0)
    message = Generate(id=0, prompt=[1], max_tokens=9999, sampling=Sampling())
    request = replace(REQUEST, logprobs=100, is_streamed=is_streamed)
    generation = Generation(request, [message], 0.0, 0.0, account)
    for _ in range(2000):
        generation.add_token(generation.sequences[0], 5, "a", 1.0)
        if is_read:
            await anext(generation)
    error = account.holder.error
    assert (error and error.code) == (None if is_streamed and is_read else "request_too_large")
