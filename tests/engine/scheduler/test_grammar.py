from tests.support.harness import Harness, text


def test_a_sequence_waits_for_its_grammar_while_others_run():
    harness = Harness()
    harness.jobs_per_step = lambda: 0
    held = harness.submit(text(9, 1), 30, grammar="stop 20")
    free = harness.submit(text(9, 2), 30)
    harness.step_until(lambda: free.reason and harness.engine.can_sleep)
    assert not held.tokens
    assert (harness.engine.status().num_waiting, harness.engine.status().num_running) == (1, 0)

    harness.readers.work(1)
    assert not harness.engine.can_sleep
    harness.finish()
    assert (len(held.tokens), held.reason) == (20, "stop")
    harness.check_replies()


def test_an_abort_spares_the_compiler_its_work():
    harness = Harness()
    reply = harness.submit(text(9, 1), grammar="stop 20")
    harness.abort(0)
    assert reply.reason == "abort"
    assert harness.readers.jobs[0][0].cancelled()
    assert harness.engine.idle
    assert harness.engine.status().num_waiting == 0


def test_steps_with_a_grammar_overlap_too():
    harness = Harness()
    harness.ask(text(9, 1), 50, grammar="stop 99")
    assert all(plan.awaits_masks for plan in harness.runner.plans)
    assert harness.runner.num_overlapped == 49
