"""Whose fault crashes are, and what follows for a tenant that causes them."""

import asyncio

import pytest

from stoker.frontend.client.tokenizers import Tokenizers
from stoker.frontend.errors import ApiError
from stoker.frontend.recovery.blame import BAR_SECONDS, Blame
from tests.frontend.client.test_outages import settle
from tests.frontend.client.test_pins import Replica
from tests.support.crashing import System, in_loop
from tests.support.fake_model import POISON
from tests.support.harness import text


def fragile(*arguments):
    system = System(*arguments)
    system.is_fatal = lambda plan: any(POISON in chunk.tokens for chunk in plan.chunks)
    return system


def poison(system, seed, tenant="a"):
    return system.submit([*text(5, seed), POISON], 9, tenant=tenant)


def num_charged(system):
    return sum(crash.is_the_workers_fault for crash in system.verdicts)


@pytest.mark.parametrize("num_replicas", [1, 2])
@in_loop
async def test_fifty_fatal_requests_cost_a_few_restarts_and_bar_only_their_tenant(num_replicas):
    system = fragile(num_replicas)
    innocent = system.submit([1], 30, tenant="b")
    reply, *errors = await system.finish([innocent, *(poison(system, i) for i in range(50))])
    assert reply[0].num_choice_tokens == 30
    assert {error.code for error in errors} == {"worker_crashed", "tenant_barred"}
    assert len(system.crashes) <= 6 * num_replicas
    assert num_charged(system) == 0
    with pytest.raises(ApiError) as refusal:
        system.submit([1], 9, tenant="a")
    assert (refusal.value.status, refusal.value.headers["Retry-After"]) == (429, "600")


@in_loop
async def test_a_bar_ends_and_the_next_comes_sooner_and_lasts_longer():
    system = fragile()
    await system.finish([system.submit([1], 9, tenant="b"), poison(system, 0)])
    await system.finish([system.submit([1], 9, tenant="a"), poison(system, 1)])
    system.now += BAR_SECONDS
    await system.finish([poison(system, 2)])
    with pytest.raises(ApiError, match="another 1200 s"):
        system.submit([1], 9, tenant="a")


@pytest.mark.parametrize("tenant", ["", "the only one"])
@in_loop
async def test_without_other_tenants_nobody_is_barred_and_no_restart_is_used_up(tenant):
    system = fragile()
    errors = await system.finish([poison(system, seed, tenant) for seed in range(6)])
    assert {error.code for error in errors} == {"worker_crashed"}
    assert num_charged(system) == 0


@in_loop
async def test_a_tenant_that_leaves_after_each_crash_is_barred_too():
    system = fragile()
    await system.finish([system.submit([1], 9, tenant="b")])
    for seed in range(system.blame.max_unproven):
        generation = poison(system, seed)
        system.turn()
        system.schedulers.release(generation)
        system.revive()
    with pytest.raises(ApiError, match="again and again"):
        poison(system, 99)
    assert num_charged(system) == 0


@in_loop
async def test_a_crash_that_every_request_gets_past_is_the_workers_fault():
    system = System()
    system.submit([1], 50, tenant="a"), system.submit([2], 2, tenant="b")
    system.kill()
    system.revive()
    assert num_charged(system) == 0
    for _ in range(15):
        system.turn()
    assert (num_charged(system), system.blame.witnesses) == (1, {})


def test_a_request_is_not_held_against_its_tenant_if_anothers_work_met_the_crash_too():
    blame = Blame()
    blame.check("a")
    for request in range(3):
        blame.on_crash()
        blame.add_witness("a's pin", "a")
        blame.add_witness(request, "b")
        blame.convict(request)
    assert blame.pop_newly_barred() == {}


@in_loop
async def test_jobs_that_crash_the_tokenizer_bar_their_tenant():
    tokenizers = Tokenizers([worker := Replica()], blame := Blame())
    blame.check("b")
    jobs = asyncio.gather(
        *(tokenizers.decode("a", "", [1]) for _ in range(9)), return_exceptions=True
    )
    num_crashes = 0
    await settle()
    while not jobs.done():
        num_crashes += 1
        blame.on_crash()
        tokenizers.suspend(worker)
        await settle()
        tokenizers.resume(worker)
        await settle()
    assert sorted(error.status for error in jobs.result()) == [429] * 7 + [500] * 2
    assert num_crashes <= 12


@in_loop
async def test_suspects_that_waited_for_a_replica_which_is_given_up_are_tried_on_another():
    system = System(3)
    generation = system.submit([1], 9)
    for _ in range(2):
        system.kill(generation.sequences[0].replica)
    system.schedulers.give_up()
    for _ in range(20):
        system.turn()
    assert generation.outcome == "completed"
