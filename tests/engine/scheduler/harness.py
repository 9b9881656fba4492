"""Drives a scheduler step by step, checking its accounts and its messages as it goes."""

import random
from collections import Counter

from stoker.engine.scheduler.loop import Pipeline
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Abort, Generate
from tests.support.fake_model import GPU, VOCAB_SIZE, FakeRunner, Reply, engine_info, solo


def text(length, seed):
    """Random tokens. Texts with different seeds below VOCAB_SIZE differ from the first token."""
    return [seed % VOCAB_SIZE, *random.Random(seed).choices(range(VOCAB_SIZE), k=length)][:length]


def check_pages(scheduler, num_pages):
    pool = scheduler.pool
    users = Counter(node for running in scheduler.running.values() for node in running.table.nodes)
    pages = pool.free + [node.page for node in [*pool.cached, *users]]
    assert sorted(pages) == list(range(num_pages)), "free + cached + in use, one owner for each"
    assert all(node.num_users == count for node, count in users.items())

    evicted = set()
    for node in pool.cached:
        assert not node.num_users
        assert node.num_filled
        assert evicted.issuperset(node.children), "only leaves are evicted"
        evicted.add(node)
    for node in [pool.root, *pool.cached, *users]:
        keys = [child.key for child in node.children]
        assert keys == sorted(keys)
        assert all(child.parent is node for child in node.children)
        assert all(child in users or child in pool.cached for child in node.children)


class Harness:
    def __init__(self, runner=FakeRunner, device=GPU, **info):
        self.runner = runner(engine_info(**info), device)
        self.pipeline = Pipeline(self.runner)
        self.scheduler = self.pipeline.scheduler
        self.requests = []
        self.replies = []

    def submit(self, prompt, max_tokens=4, **sampling):
        """Returns the reply, which fills in as steps are taken."""
        request = Generate(
            id=len(self.requests),
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(**sampling),
        )
        self.requests.append(request)
        self.replies.append(Reply())
        self._record(self.pipeline.accept(request))
        return self.replies[-1]

    def abort(self, *ids):
        self._record(self.pipeline.accept(Abort(list(ids))))

    def step(self, count=1):
        for _ in range(count):
            self._record(self.pipeline.advance())

    def step_until(self, condition):
        """Returns the plans that it took."""
        first = len(self.runner.plans)
        for _ in range(20_000):
            if condition():
                return self.runner.plans[first:]
            self.step()
        raise AssertionError("the scheduler is stuck")

    def finish(self):
        plans = self.step_until(lambda: self.pipeline.idle)
        assert all(reply.reason for reply in self.replies)
        assert not self.scheduler.running
        return plans

    def ask(self, prompt, max_tokens=4, **sampling):
        reply = self.submit(prompt, max_tokens, **sampling)
        self.finish()
        return reply

    def check_replies(self):
        for request, reply in zip(self.requests, self.replies, strict=True):
            expected = solo(request)
            if reply.reason == "abort":
                assert reply.tokens == expected.tokens[: len(reply.tokens)]
            else:
                assert reply == expected

    def _record(self, output):
        if isinstance(self.runner, FakeRunner):
            check_pages(self.scheduler, self.runner.info.num_pages)
        if output is None:
            return
        for prefilled in output.prefilled:
            reply = self._open_reply(prefilled.id)
            assert reply.num_cached_tokens is None, "a second Prefilled"
            reply.num_cached_tokens = prefilled.num_cached_tokens
            reply.prompt_logprobs = prefilled.prompt_logprobs
        for index, (id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            reply = self._open_reply(id)
            assert reply.num_cached_tokens is not None, "a token before Prefilled"
            reply.tokens.append(token)
            if index in output.logprobs:
                reply.logprobs.append(output.logprobs[index])
        for finished in output.finished:
            self._open_reply(finished.id).reason = finished.reason

    def _open_reply(self, id):
        assert self.replies[id].reason is None, "a message after Finished"
        return self.replies[id]
