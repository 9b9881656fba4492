"""Compiles grammars on threads of their own, so that steps go on meanwhile."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from ...engine.scheduler.constraint import Matcher
from ...ipc.sampling import Grammar
from ...ipc.settings import EngineSettings

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

NUM_THREADS = 2  # one slow grammar does not hold up the others
NUM_REMEMBERED = 16


class Compiler:
    """Nothing is imported or built before it is needed: most servers never see a grammar."""

    def __init__(self, settings: EngineSettings, vocab_size: int) -> None:
        self._settings = settings
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(NUM_THREADS, "grammar")
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: Callable[[Grammar], LLMatcher] = lru_cache(NUM_REMEMBERED)(self._compile)

    def warm_up(self) -> None:
        self._threads.submit(self._load_tokenizer)

    def compile(
        self, grammar: Grammar, stop_tokens: frozenset[int], output: list[int]
    ) -> Future[Matcher | str]:
        """The engine's `Compile`."""
        return self._threads.submit(self._start, grammar, stop_tokens, output)

    def _start(
        self, grammar: Grammar, stop_tokens: frozenset[int], output: list[int]
    ) -> Matcher | str:
        try:
            from .matcher import GuidanceMatcher

            own = self._compiled(grammar).deep_copy()
            if output:
                own.consume_tokens(output)
            matcher = GuidanceMatcher(own, stop_tokens, self._vocab_size)
        except Exception as error:  # one sequence's fault must not reach the others
            traceback.print_exception(error)
            return repr(error)
        return matcher.error or matcher

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._load_tokenizer(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first builds much that copies keep
        return matcher

    def _load_tokenizer(self) -> "LLTokenizer":
        from .files import TextFiles
        from .guidance import guidance_tokenizer

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = guidance_tokenizer(TextFiles(self._settings), self._vocab_size)
            return self._tokenizer
