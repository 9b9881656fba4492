from itertools import count

import pytest

from stoker.engine.engine import Engine, run, run_to_completion
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Abort, Finished, Generate
from tests.support.fake_model import FakeRunner, solo
from tests.support.harness import text


class WouldBlockError(Exception):
    pass


def request(id, max_tokens):
    return Generate(id=id, prompt=text(20, id), max_tokens=max_tokens, sampling=Sampling())


def serve(runner, batches):
    """Hands over a batch at each `receive`. Returns what was sent when the loop goes to sleep."""
    sent, polls = [], count()

    def receive(block):
        assert next(polls) < 1000, "the loop spins"
        if block and not batches:
            raise WouldBlockError
        return batches.pop(0) if batches else []

    with pytest.raises(WouldBlockError):
        run(Engine(runner), receive, sent.append)
    return sent


def test_a_request_is_forwarded_ahead_of_its_output():
    sent = serve(FakeRunner(), [[request(0, 5)]])
    assert sent[0] == request(0, 5)
    assert [token for output in sent[1:] for token in output.tokens] == solo(sent[0]).tokens


def test_the_loop_sleeps_only_once_its_work_is_done():
    runner = FakeRunner()
    sent = serve(runner, [[request(0, 5)]])
    assert [end for output in sent[1:] for end in output.finished] == [Finished(0, "length")]
    assert not runner.pending


def test_a_message_is_read_while_a_sequence_runs():
    sent = serve(FakeRunner(), [[request(0, 500)], [], [], [Abort([0])]])
    assert [end for output in sent[1:] for end in output.finished] == [Finished(0, "abort")]


def test_an_abort_right_behind_its_request_is_answered_without_a_step():
    runner = FakeRunner()
    sent = serve(runner, [[request(0, 5), Abort([0])]])
    assert [end for output in sent[1:] for end in output.finished] == [Finished(0, "abort")]
    assert not runner.plans


def test_the_next_step_is_launched_before_this_one_is_read():
    runner = FakeRunner()
    list(run_to_completion(runner, [request(0, 5)]))
    assert runner.num_overlapped == len(runner.plans) - 1 > 0


def test_each_drain_starts_with_an_empty_cache():
    runner = FakeRunner()
    for _ in range(2):
        outputs = list(run_to_completion(runner, [request(0, 5)]))
        assert outputs[0].prefilled[0].num_cached_tokens == 0
        assert outputs[-1].finished == [Finished(0, "length")]
