"""The messages so far, and the way to add to them."""

from ..load.client import Client
from ..load.errors import LoadError
from ..load.exchange import Message, Request, message
from ..load.terminal import Terminal
from .flags import ChatSettings
from .reply import Reply, timing


class Conversation:
    def __init__(self, settings: ChatSettings, client: Client, terminal: Terminal) -> None:
        self.system_prompt = settings.system_prompt
        self._max_tokens = settings.max_tokens
        self._client = client
        self._terminal = terminal
        self._history: list[Message] = []  # whole turns: templates insist that roles alternate
        self._latest: list[Message] = []  # as last sent, whatever came of it

    def clear(self) -> None:
        self._history, self._latest = [], []

    async def ask(self, question: str) -> None:
        self._latest = [*self._history, message("user", question)]
        await self.retry()

    async def retry(self) -> None:
        """An answer that is stopped or fails is kept as far as it got."""
        if not self._latest:
            raise LoadError("nothing has been asked yet")
        system = [message("system", self.system_prompt)] if self.system_prompt else []
        request = Request(system + self._latest, self._max_tokens)
        reply = Reply(self._terminal)
        try:
            exchange, _ = await self._client.send(request, watch=reply.add)
        finally:
            reply.end_line()
            if reply.answer:
                self._history = [*self._latest, message("assistant", reply.answer)]
        if exchange.cause:
            raise LoadError(f"{exchange.cause}: {exchange.detail}")
        self._terminal.note(timing(exchange), "dim cyan")
