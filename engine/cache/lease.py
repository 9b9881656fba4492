"""One sequence's hold on the pages of the pool."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..step import PageId
from .pool import PagePool
from .tree import TOKEN_BYTES, Node, Root, num_common_tokens, pack

# Fewer tokens than this are computed again sooner than waited a step for.
MIN_TOKENS_WORTH_A_WAIT = 4


class Start(NamedTuple):
    """Where a sequence's next chunk begins, and the page copy that lets it begin there."""

    position: int
    copy: tuple[PageId, PageId] | None = None


class Claim:
    """What a sequence would take from the pool as it is now."""

    def __init__(
        self, pool: PagePool, namespace: str, tokens: list[int], num_reusable: int
    ) -> None:
        self.tokens = tokens
        self.num_reusable = num_reusable
        self.keys = pool.keys(tokens)
        whole = self.keys[: num_reusable // pool.page_size]
        self.root = pool.root(namespace, whole)
        self.found = list(self.root.descend(whole[self.root.base :]))
        self.num_pages = len(self.keys) - self.root.base  # beside the system prompt's

    @property
    def num_wanted(self) -> int:
        """Pages that would cease to be available."""
        return self.num_pages - sum(1 for node in self.found if node.num_users)


@dataclass(slots=True, eq=False)
class PageTable:
    """The system prompt's pages first, then shared ones, then private ones.

    A prompt's whole pages enter the tree before they are computed. Whoever is planned first fills
    them and the others skip ahead, so a prefix is computed once whatever becomes of any one holder.
    A page is filled in order, and by one sequence in any one step.
    """

    pool: PagePool
    root: Root
    sequence_id: int
    user: str
    tokens: list[int]  # the sequence's own list, which grows
    num_reusable: int  # from this position on the sequence needs logits, which no cache holds
    max_stored: int  # from this position on its KV stays private
    nodes: list[Node]
    num_shared: int
    num_computed: int  # tokens whose KV is there once every planned step has run
    num_reported: int = 0  # leading pages whose ids the runner has for certain

    @classmethod
    def take(
        cls, pool: PagePool, claim: Claim, sequence_id: int, user: str, max_stored: int
    ) -> Self:
        """Take pages for all of the claim's tokens. Enough must be available."""
        root, keys, size = claim.root, claim.keys, pool.page_size
        for node in claim.found:
            pool.hold(node, user)
        pool.shares.note_activity(user)
        nodes = pool.system[: root.base] + claim.found
        num_shared = max(len(nodes), min(claim.num_reusable, max_stored) // size)
        parent = claim.found[-1] if claim.found else root
        if source := parent.closest(keys[len(nodes)])[0]:
            pool.touch(source)  # or the pages taken below might evict it before it is copied
        num_found = len(nodes)
        nodes += pool.allocate(user, len(keys) - num_found)
        for index in range(num_found, num_shared):
            nodes[index].link(parent, keys[index])
            parent = nodes[index]
        if (num_listed := min(size - 1, max_stored - num_shared * size)) > 0:
            # Listed under a short key, the first private page can be copied but not shared.
            nodes[num_shared].link(parent, keys[num_shared][: num_listed * TOKEN_BYTES])
        return cls(
            pool,
            root,
            sequence_id,
            user,
            claim.tokens,
            claim.num_reusable,
            max_stored,
            nodes,
            num_shared,
            num_computed=root.base * size,
        )

    @property
    def held(self) -> list[Node]:
        """The system prompt's pages need no holding."""
        return self.nodes[self.root.base :]

    @property
    def num_spare(self) -> int:
        """Places for tokens after those that are computed."""
        return len(self.nodes) * self.pool.page_size - self.num_computed

    def catch_up(self) -> None:
        """Skip what others have filled in."""
        size = self.pool.page_size
        for index in range(self.num_computed // size, self.num_shared):
            num_filled = self.nodes[index].num_filled
            self.num_computed = index * size + num_filled
            if num_filled < size:
                break

    def find_start(self, step: int) -> Start | None:
        """None if the sequence does better to wait for what `step` is already computing."""
        self.catch_up()
        position, size = self.num_computed, self.pool.page_size
        node = self.nodes[position // size]
        if node.step == step:
            return None
        if node.num_filled or position // size > self.num_shared or position >= self.num_reusable:
            return Start(position)

        source, num_now = self._closest(unless_step=step)  # a copy precedes the step
        num_later = self._closest()[1]
        if num_later > num_now and (
            num_later - num_now >= MIN_TOKENS_WORTH_A_WAIT
            or position + num_later == self.num_reusable
        ):
            return None
        return Start(position + num_now, (source.page, node.page) if source else None)

    def num_in_pool(self) -> int:
        """Leading tokens that need no computing, with those that a copy would bring."""
        self.catch_up()
        if self.num_computed % self.pool.page_size or self.num_computed >= self.num_reusable:
            return self.num_computed
        return self.num_computed + self._closest()[1]

    def fill(self, end: int, step: int | None) -> None:
        """Record that `step` computes the tokens up to `end`, or that they are loaded (None)."""
        size = self.pool.page_size
        for index in range(self.num_computed // size, -(-end // size)):
            node = self.nodes[index]
            node.num_filled = min(size, end - index * size)
            node.writer, node.step = self.sequence_id, step
        self.num_computed = end

    def share_full_pages(self) -> None:
        """List them in the tree, which frees any that it already has."""
        size = self.pool.page_size
        for index in range(self.num_shared, min(self.num_computed, self.max_stored) // size):
            node, twin = self._list_first_private_page(
                self.tokens[index * size : (index + 1) * size]
            )
            if twin is not None:
                if twin.num_filled < size:  # its holders get our page and skip ahead
                    twin.page, node.page = node.page, twin.page
                    twin.num_filled, twin.writer = size, self.sequence_id
                self.pool.hold(twin, self.user)
                self.pool.drop(node)
                self.nodes[index] = twin
                self.num_reported = min(self.num_reported, index)
            self.num_shared += 1

    def grow(self) -> None:
        """Add a page after the last. One must be available."""
        self.nodes += self.pool.allocate(self.user, 1)

    def shrink(self) -> None:
        """Give back the pages that only wrong guesses wrote."""
        while self.num_spare >= self.pool.page_size:
            self.pool.drop(self.nodes.pop())

    def report(self, num_drafted: int = 0) -> tuple[int, list[PageId]]:
        """The entries that the runner needs for this step: the first index, and the pages."""
        first, size = self.num_reported, self.pool.page_size
        self.num_reported = self.num_computed // size
        end = -(-(self.num_computed + num_drafted) // size)
        return first, [node.page for node in self.nodes[first:end]]

    def seal(self) -> None:
        """Let others find all that was computed and may be stored."""
        self.share_full_pages()
        start, end = self.num_shared * self.pool.page_size, min(self.num_computed, self.max_stored)
        if start < end:
            self._list_first_private_page(self.tokens[start:end])

    def release(self) -> None:
        """Give up every page, leaving what was computed in the cache."""
        self.seal()
        for node in reversed(self.held):
            self.pool.release(node, self.user)
        self.pool.shares.note_activity(self.user)
        self.pool.num_releases += 1

    def _parent(self, index: int) -> Node:
        return self.nodes[index - 1] if index > self.root.base else self.root

    def _closest(self, unless_step: int | None = None) -> tuple[Node | None, int]:
        """The best page to copy into the next, which is empty, and how many tokens it brings."""
        position, size, system = self.num_computed, self.pool.page_size, self.pool.system
        index = position // size
        key = pack(self.tokens[position : min(position + size, self.num_reusable)])
        source, count = self._parent(index).closest(key, unless_step)
        if index == self.root.base < len(system):
            common = num_common_tokens(system[index].key, key)
            if common > count:
                return system[index], common
        return source, count

    def _list_first_private_page(self, tokens: list[int]) -> tuple[Node, Node | None]:
        """Enter it in the tree as holding `tokens`. Returns it, and any sibling with that key."""
        node, key = self.nodes[self.num_shared], pack(tokens)
        parent = self._parent(self.num_shared)
        twin = parent.child(key)
        node.link(parent, key)
        node.num_filled, node.writer = len(tokens), self.sequence_id
        return node, twin
