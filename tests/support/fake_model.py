"""A runner without a model, which holds the scheduler to the contract in `engine/step.py`.

A token's "KV" is a hash of the token and of all the KV before it, read back through the page table.
So a wrong page, a missed copy or a wrong order changes the output.
"""

from collections import deque
from dataclasses import dataclass, field

from stoker.engine.cache.spec import CacheSpec, KvLayout
from stoker.engine.cache.tiers.disk.identity import KvIdentity
from stoker.engine.step import MAX_SCORED_TOKENS, NO_TOKEN, StepResult, mask_bytes
from stoker.ipc.sampling import Logprobs, Sampling
from stoker.ipc.sequences import EngineInfo
from tests.support.fake_grammar import FakeMatcher

VOCAB_SIZE = 50
POISON = VOCAB_SIZE  # in a context, it makes the logits not finite
SLIP_EVERY = 16
EMPTY = 0
KV_BYTES = 16
NAN = b"\xc0\x7f" * 8


def engine_info(
    num_pages=512, page_size=16, num_slots=32, max_prefill_length=2048, speculates=False
):
    return EngineInfo(
        backend="fake",
        vocab_size=VOCAB_SIZE + 1,
        context_length=num_pages * page_size,
        num_pages=num_pages,
        page_size=page_size,
        num_slots=num_slots,
        max_prefill_length=max_prefill_length,
        speculates=speculates,
    )


def kv_identity(weights="fake"):
    return KvIdentity(
        KvLayout((CacheSpec(1, 4),)), "BF16", VOCAB_SIZE + 1, lambda: {"weights": weights}
    )


def encode_kv(kv):
    """As eight bfloat16 values, each with one byte of the hash as its lower half."""
    return NAN if kv < 0 else bytes(half for byte in kv.to_bytes(8) for half in (byte, 0))


def decode_kv(data):
    assert data != NAN, "KV that is not finite was stored"
    return int.from_bytes(data[::2])


def next_kv(context, token):
    """Negative from a poisoned token on."""
    kv = hash((*context, token)) % 2**60 + 1
    return -kv if token in (POISON, NO_TOKEN) or (context and context[-1] < 0) else kv


def make_matcher(grammar, stop_tokens, output, tenant=""):
    matcher = FakeMatcher(grammar, stop_tokens, output, VOCAB_SIZE)
    return matcher.error or matcher


def sample(kv, sampling, num_output_tokens, allowed=None):
    """With a `top_k`, it counts up to that over and over, with a slip now and then."""
    if kv < 0:
        return NO_TOKEN
    noise = (sampling.seed, sampling.choice) if sampling.temperature else ()
    token = hash((kv, *noise)) % VOCAB_SIZE
    if sampling.top_k and hash((token, kv)) % SLIP_EVERY:
        token = num_output_tokens % sampling.top_k
    banned = sampling.stop_token_ids if num_output_tokens < sampling.min_tokens else ()
    while token in banned or (allowed is not None and token not in allowed):
        token = (token + 1) % VOCAB_SIZE
    return token


def score(kv, token):
    return Logprobs(-float(hash((kv, token)) % 10**9), [], [])


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    reason: str | None = None
    num_cached_tokens: int | None = field(default=None, compare=False)


def solo(request):
    """The right reply, worked out with no scheduler and no pages."""
    reply, sampling, context = Reply(reason="length"), request.sampling, []
    matcher = request.grammar and make_matcher(request.grammar, sampling.stop_token_ids, [])
    if isinstance(matcher, str):
        return Reply(reason="error")
    for token in request.prompt:
        context.append(next_kv(context, token))
    if sampling.prompt_logprobs is not None:
        reply.prompt_logprobs = list(map(score, context, request.prompt[1:]))
    while len(reply.tokens) < request.max_tokens:
        token = sample(context[-1], sampling, len(reply.tokens), matcher and matcher.allowed())
        if token == NO_TOKEN:
            reply.reason = "error"
            break
        reply.tokens.append(token)
        if sampling.logprobs is not None:
            reply.logprobs.append(score(context[-1], token))
        if matcher and matcher.advance(token) and matcher.error:
            reply.reason = "error"
            break
        if token in sampling.stop_token_ids or (matcher and matcher.is_complete):
            reply.reason = "stop"
            break
        context.append(next_kv(context, token))
    return reply


@dataclass(frozen=True)
class Device:
    """How long a step is said to take."""

    step: float
    token: float
    context: float

    def seconds(self, plan):
        spans = [
            (position, 1 + len(plan.drafts.get(index, ())))
            for index, position in enumerate(plan.decode_positions)
        ]
        spans += [(chunk.start, len(chunk.tokens)) for chunk in plan.chunks]
        rows = self.token * sum(count for _, count in spans)
        attention = self.context * sum(count * (start + count / 2) for start, count in spans)
        return max(self.step, rows) + attention  # reading the weights hides the first few rows


SLOW_CPU = Device(step=25e-3, token=3e-3, context=1e-6)
FAST_CPU = Device(step=16e-3, token=0.8e-3, context=0.25e-6)
GPU = Device(step=3e-3, token=4e-6, context=0.5e-9)


@dataclass
class SlotState:
    sampling: Sampling
    num_prompt_tokens: int
    pages: list = field(default_factory=list)
    last_token: int | None = None


class Pending:
    def __init__(self, runner, plan):
        self._runner, self._plan = runner, plan
        self.computed = None if plan.awaits_masks else runner.compute(plan, {})

    def set_masks(self, masks):
        assert self.computed is None
        size, allowed = mask_bytes(self._runner.info.vocab_size), {}
        assert len(masks.bits) == size * len(masks.draws)
        for index, draw in enumerate(masks.draws):
            bits = int.from_bytes(masks.bits[index * size :][:size], "little")
            allowed[draw] = {token for token in range(VOCAB_SIZE) if bits >> token & 1}
        self.computed = self._runner.compute(self._plan, allowed)

    def result(self):
        assert self._runner.pending.popleft() is self, "results are taken in the order of launch"
        self.computed.seconds = self._runner.device.seconds(self._plan)
        return self.computed


class TimedRunner:
    """Computes nothing, for tests of planning on long prompts. Every token that it draws is 1."""

    def __init__(self, info=None, device=GPU):
        self.info = info or engine_info()
        self.device = device
        self.plans = []
        self.num_overlapped = 0  # steps launched while another ran
        self.pending = deque()

    def launch(self, plan):
        assert len(self.pending) < 2
        assert all(pending.computed for pending in self.pending), "it has had no masks"
        assert plan.decode_slots or plan.chunks or plan.page_saves or plan.page_loads
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.info.max_prefill_length
        assert sum(len(chunk.targets) for chunk in plan.chunks) <= MAX_SCORED_TOKENS
        slots = plan.decode_slots + [chunk.slot for chunk in plan.chunks]
        assert len(set(slots)) == len(slots)
        assert all(0 <= slot < self.info.num_slots for slot in slots)
        assert list(plan.drafts) == sorted(plan.drafts)
        assert self.info.speculates or not plan.drafts
        self.plans.append(plan)
        self.num_overlapped += len(self.pending)
        self.pending.append(Pending(self, plan))
        return self.pending[-1]

    def compute(self, plan, allowed):
        return StepResult([1] * (len(plan.decode_slots) + sum(c.samples for c in plan.chunks)))

    @property
    def num_chunk_tokens(self):
        return sum(len(chunk.tokens) for plan in self.plans for chunk in plan.chunks)


class FakeRunner(TimedRunner):
    def __init__(self, info=None, device=GPU):
        super().__init__(info, device)
        self.pages = {}  # those that have been touched
        self.slots = {}

    def compute(self, plan, allowed):
        """`allowed` has the tokens of each draw that has a mask."""
        for admission in plan.admissions:
            self.slots[admission.slot] = SlotState(admission.sampling, admission.num_prompt_tokens)
        for update in plan.page_updates:
            table = self.slots[update.slot].pages
            assert update.first <= len(table)
            assert all(0 <= page < self.info.num_pages for page in update.pages)
            table[update.first : update.first + len(update.pages)] = update.pages
        saved = b"".join(encode_kv(kv) for page in plan.page_saves for kv in self.pages[page])
        self._load(plan)
        sources = {source for source, _ in plan.page_copies}
        for source, destination in plan.page_copies:
            assert destination not in sources, "copies may run in any order"
            self.pages[destination] = list(self.pages[source])

        result, writers = StepResult([], saved=saved), {}
        contexts = []
        for index, slot in enumerate(plan.decode_slots):
            position = plan.decode_positions[index]
            tokens = [self.slots[slot].last_token, *plan.drafts.get(index, ())]
            contexts.append(self._forward(slot, position, tokens, writers))
            self._sample(slot, contexts[index][: position + 1], result, allowed.get(index))
        for chunk in plan.chunks:
            context = self._forward(chunk.slot, chunk.start, chunk.tokens, writers)
            if chunk.targets:
                scores = map(score, context[chunk.start :], chunk.targets)
                result.prompt_logprobs[chunk.slot] = list(scores)
            if chunk.samples:
                self._sample(chunk.slot, context, result, allowed.get(len(result.tokens)))
        first = len(result.tokens)
        for index, draft in plan.drafts.items():
            slot = plan.decode_slots[index]
            for ahead, token in enumerate(draft):
                if token != self.slots[slot].last_token:
                    break
                result.accepted.append(index)
                context = contexts[index][: plan.decode_positions[index] + ahead + 2]
                self._sample(slot, context, result, allowed.get(first + ahead))
            first += len(draft)
        return result

    def _load(self, plan):
        size, data = self.info.page_size, plan.loaded
        assert len(data) == len(set(plan.page_loads)) * size * KV_BYTES
        values = [decode_kv(data[at : at + KV_BYTES]) for at in range(0, len(data), KV_BYTES)]
        for index, page in enumerate(plan.page_loads):
            self.pages[page] = values[index * size : (index + 1) * size]

    def _forward(self, slot, start, tokens, writers):
        size, table = self.info.page_size, self.slots[slot].pages
        context = [kv for page in table[: -(-start // size)] for kv in self.pages[page]][:start]
        assert len(context) == start
        assert EMPTY not in context
        for position, token in enumerate(tokens, start):
            page, offset = table[position // size], position % size
            assert writers.setdefault(page, slot) == slot, "two sequences write one page"
            if offset == 0:
                self.pages[page] = [EMPTY] * size
            context.append(next_kv(context, token))
            self.pages[page][offset] = context[-1]
        return context

    def _sample(self, slot, context, result, allowed):
        state = self.slots[slot]
        token = sample(context[-1], state.sampling, len(context) - state.num_prompt_tokens, allowed)
        if state.sampling.logprobs is not None:
            result.logprobs[len(result.tokens)] = score(context[-1], token)
        state.last_token = token
        result.tokens.append(token)
