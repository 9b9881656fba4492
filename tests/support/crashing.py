"""A frontend, its schedulers and their detokenizer in one thread, any of which a test may kill."""

import asyncio
from collections import deque
from functools import partial, wraps

from msgspec import msgpack

from stoker.engine.engine import Engine, EngineContext, Message
from stoker.frontend.client.generation import Generation
from stoker.frontend.client.request import Caller, Options, Request
from stoker.frontend.client.schedulers import Schedulers
from stoker.frontend.errors import ApiError
from stoker.frontend.recovery.blame import Blame
from stoker.frontend.stats.summary import summarize
from stoker.frontend.stats.tracker import Tracker
from stoker.ipc.lifecycle import ModelDefaults
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate, ReportStatus, TextOptions
from stoker.workers.detokenize.detokenizer import Detokenizer
from stoker.workers.tokens.vocabulary import Vocabulary
from tests.support.fake_model import FakeRunner, engine_info, make_matcher
from tests.support.harness import Threads
from tests.support.tiny_tokenizer import TOKENIZER

VOCABULARY = Vocabulary(TOKENIZER.to_str())
REQUEST = Request(
    prompts=[], options=Options(), caller=Caller(namespace="", user=""), reports_progress=True
)


def in_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


class CrashError(Exception):
    pass


class Replica:
    """Stands for the frontend's `Sender` too."""

    def __init__(self, number, info):
        self._number, self._threads = number, Threads()
        self.start(info)

    def start(self, info):
        self.inbox, self.runner, self._reported = deque(), FakeRunner(info), None
        compile = partial(self._threads.submit, make_matcher)
        self.engine = Engine(self.runner, EngineContext(replica=self._number, compile=compile))

    def send(self, message):
        assert self.engine, "a message for a replica that is down"
        self.inbox.append(msgpack.decode(msgpack.encode(message), type=Message))

    def turn(self, send, is_fatal):
        while self.inbox:
            if isinstance(message := self.inbox.popleft(), Generate):
                send(message)
            if output := self.engine.accept(message):
                send(output)
        self._threads.work(100)
        output = self.engine.advance()
        if any(map(is_fatal, self.runner.plans[-1:])):
            raise CrashError
        if output:
            send(output)
        if (status := self.engine.status()) != self._reported:
            self._reported = status
            send(self.engine.accept(ReportStatus()))


class System:
    """Needs a running event loop."""

    def __init__(self, num_replicas=1, **info):
        self.info = engine_info(**info)
        self.replicas = [Replica(number, self.info) for number in range(num_replicas)]
        self.tracker = Tracker(num_replicas)
        self.now = 0.0
        self.blame = Blame(lambda: self.now)
        self.schedulers = Schedulers(self.replicas, [self.tracker], self.blame)
        self.schedulers.on_ready(self.info, 0.0)
        self.detokenizer, self._outputs = Detokenizer(VOCABULARY), deque()
        self.is_fatal = lambda plan: False
        self.crashes = []  # for each, whether a suspect's trial excused it
        self.verdicts = []  # for each, what the blame knows of it

    def submit(
        self,
        prompt,
        max_tokens,
        n=1,
        grammar=None,
        stop=(),
        echo=False,
        user="",
        tenant="",
        **sampling,
    ):
        make = partial(Generate, prompt=prompt, max_tokens=max_tokens, grammar=grammar, user=user)
        text = TextOptions(stop=stop, echo=echo)
        sequences = [
            make(
                id=next(self.schedulers.ids),
                sampling=Sampling(choice=i, **sampling),
                text=text,
                tenant=tenant,
            )
            for i in range(n)
        ]
        generation = Generation(REQUEST, sequences, 0.0, 0.0)
        self.schedulers.submit(generation)
        return generation

    def kill(self, number=0):
        """What it has already sent may still arrive."""
        self.replicas[number].engine = None
        self.verdicts.append(self.blame.on_crash())
        self.crashes.append(self.schedulers.suspend(number))

    def revive(self):
        for number, replica in enumerate(self.replicas):
            if replica.engine is None:
                replica.start(self.info)
                self.schedulers.resume(number, self.info.context_length)

    def replace_detokenizer(self, num_lost):
        for _ in range(min(num_lost, len(self._outputs))):
            self._outputs.popleft()
        self.detokenizer = Detokenizer(VOCABULARY)
        self.blame.on_crash()
        self.schedulers.suspend_all()
        self.schedulers.resume_all()

    def turn(self, num_heard=1000):
        for number, replica in enumerate(self.replicas):
            try:
                if replica.engine:
                    replica.turn(self._outputs.append, self.is_fatal)
            except CrashError:
                self.kill(number)
        for _ in range(min(num_heard, len(self._outputs))):
            message = self._outputs.popleft()
            read = self.detokenizer.add if isinstance(message, Generate) else self.detokenizer.step
            if step := read(message):
                self.schedulers.on_step(step, 1.0)

    async def finish(self, requests):
        """For each request its choices' events, joined, or its error."""
        for _ in range(5000):
            self.revive()
            self.turn()
            is_busy = [not r.engine or r.inbox or not r.engine.idle for r in self.replicas]
            if not any(is_busy):
                break
        assert all(each.outcome for each in requests), "one would hang"
        replies = []
        for generation in requests:
            try:
                replies.append(await generation.collect())
            except ApiError as error:
                replies.append(error)
            self.schedulers.release(generation)
        return replies

    def stats(self):
        return summarize(self.tracker, self.info, ModelDefaults(), "model", 2.0)
