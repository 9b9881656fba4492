"""Keeps one copy of a prompt for all the open sequences that have it."""

from weakref import WeakValueDictionary

NUM_SAMPLED = 32  # of a prompt's tokens, by which it is looked up


class _Prompt(list[int]):
    """Unlike a plain list, it can be referred to weakly."""


class SharedPrompts:
    """Choices that are replayed after a restart come a few at a time, each with its own copy."""

    def __init__(self) -> None:
        self._prompts: WeakValueDictionary[tuple[int, ...], _Prompt] = WeakValueDictionary()

    def share(self, prompt: list[int]) -> list[int]:
        """An equal list, which nobody may change."""
        key = len(prompt), *prompt[:: -1 - len(prompt) // NUM_SAMPLED]
        shared = self._prompts.get(key)
        if shared is None or shared != prompt:
            self._prompts[key] = shared = _Prompt(prompt)
        return shared
