from stoker.engine.scheduler import cost
from tests.support.fake_model import FAST_CPU, Device
from tests.support.harness import Harness, text


def drafted(plans):
    return [len(draft) for plan in plans for draft in plan.drafts.values()]


def counting(device=FAST_CPU, num_sequences=1, max_tokens=300):
    """Sequences that repeat themselves, with a slip now and then."""
    harness = Harness(device=device, speculates=True, num_slots=64)
    for seed in range(num_sequences):
        harness.submit(text(8, seed), max_tokens, top_k=7, logprobs=0)
    return harness


def test_a_reply_that_repeats_itself_takes_few_steps():
    harness = counting()
    assert len(harness.finish()) < 150
    harness.check_replies()
    reported = [count for output in harness.outputs for _, count in output.drafted]
    assert reported == drafted(harness.runner.plans)


def test_a_reply_that_does_not_keeps_its_steps_overlapped():
    harness = Harness(device=FAST_CPU, speculates=True)
    harness.ask(text(300, 1), 300)
    harness.check_replies()
    assert sum(drafted(harness.runner.plans)) < 10
    assert harness.runner.num_overlapped > 285


def test_drafts_are_shorter_where_rows_cost_more():
    cheap, dear = (counting(Device(16e-3, row, 0), max_tokens=600) for row in (1e-3, 12e-3))
    assert (
        max(drafted(dear.finish()[-50:]), default=0) <= 3 < 6 < max(drafted(cheap.finish()[-50:]))
    )


def test_a_full_batch_gets_no_drafts():
    harness = counting(num_sequences=48, max_tokens=40)
    full = [plan for plan in harness.finish() if len(plan.decode_slots) == 48]
    assert len(full) > 20
    assert not drafted(full)


def test_an_abort_amid_a_draft_leaves_only_real_tokens_in_the_cache():
    harness = counting()
    harness.step_until(lambda: max(drafted(harness.runner.plans[-1:]), default=0) > 3)
    (draft,) = harness.runner.plans[-1].drafts.values()
    harness.abort(0)
    known = harness.requests[0].prompt + harness.replies[0].tokens
    assert harness.ask([*known, *draft, 1]).num_cached_tokens == len(known)
    harness.check_replies()


def test_drafts_keep_to_what_the_runner_holds():
    limits = {"max_draft_rows": 7, "max_draft_sequences": 2}
    harness = Harness(device=Device(16e-3, 1e-5, 0), speculates=True, **limits)
    for seed, max_tokens in enumerate((40, 300, 300)):
        harness.submit(text(8, seed), max_tokens, top_k=7)
    plans = [plan for plan in harness.finish() if plan.drafts]
    harness.check_replies()
    assert max(plan.num_decode_rows for plan in plans) == 7
    assert max(len(plan.decode_slots) for plan in plans) == 2
    assert not any(plan.chunks for plan in plans)


def test_a_dear_step_is_taken_only_for_a_draft_that_pays_for_it(monkeypatch):
    def lengths(price):
        prices = cost.CostTerms(10e-3, 1e-5, 1e-9, 1e-5, 1e-9, price)
        monkeypatch.setattr(cost, "_INITIAL_PRICES", prices)
        monkeypatch.setattr(cost.CostModel, "observe", lambda *_: None)
        return drafted(counting().finish())

    assert min(lengths(0)[:-1]) <= 2 < min(lengths(20e-3)[:-1])
    assert not lengths(200e-3)
