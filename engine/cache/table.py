"""One sequence's hold on the pages of the pool."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..step import PageId
from .pool import PagePool
from .tree import TOKEN_BYTES, Node, pack

# Fewer tokens than this are computed again sooner than waited a step for.
MIN_TOKENS_WORTH_A_WAIT = 4


class Start(NamedTuple):
    """Where a sequence's next chunk begins, and the page copy that lets it begin there."""

    position: int
    copy: tuple[PageId, PageId] | None = None


@dataclass(slots=True, eq=False)
class PageTable:
    """Shared pages first, then private ones.

    A prompt's whole pages enter the tree before they are computed. Whoever is planned first fills
    them and the others skip ahead, so a prefix is computed once whatever becomes of any one holder.
    A page is filled in order, and by one sequence in any one step.
    """

    pool: PagePool
    sequence_id: int
    tokens: list[int]  # the sequence's own list, which grows
    num_reusable: int  # from this position on the sequence needs logits, which no cache holds
    nodes: list[Node]
    num_shared: int
    num_computed: int = 0  # tokens whose KV is there once every planned step has run
    num_reported: int = 0  # leading pages whose ids the runner has for certain

    @classmethod
    def claim(
        cls, pool: PagePool, sequence_id: int, tokens: list[int], num_reusable: int, spare: int
    ) -> Self | None:
        """Take pages for all of `tokens`, or none if that would leave fewer than `spare`."""
        keys = pool.keys(tokens)
        num_shared = num_reusable // pool.page_size
        nodes = list(pool.root.descend(keys[:num_shared]))
        num_in_use = sum(1 for node in nodes if node.num_users)
        if len(keys) - num_in_use + spare > pool.num_available:
            return None

        for node in nodes:
            pool.hold(node)
        parent = nodes[-1] if nodes else pool.root
        if source := parent.closest(keys[len(nodes)])[0]:
            pool.touch(source)  # or the pages taken below might evict it before it is copied
        for key in keys[len(nodes) : num_shared]:
            nodes.append(pool.allocate())
            nodes[-1].link(parent, key)
            parent = nodes[-1]
        nodes += [pool.allocate() for _ in keys[num_shared:]]
        # Listed under a short key, the first private page can be copied but not shared.
        nodes[num_shared].link(parent, keys[num_shared][: (pool.page_size - 1) * TOKEN_BYTES])
        return cls(pool, sequence_id, tokens, num_reusable, nodes, num_shared)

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
        if node.num_filled or node.parent is None or position >= self.num_reusable:
            return Start(position)

        key = pack(self.tokens[position : min(position + size, self.num_reusable)])
        source, num_now = node.parent.closest(key, unless_step=step)  # a copy precedes the step
        num_later = node.parent.closest(key)[1]
        if num_later > num_now and (
            num_later - num_now >= MIN_TOKENS_WORTH_A_WAIT
            or position + num_later == self.num_reusable
        ):
            return None
        return Start(position + num_now, (source.page, node.page) if source else None)

    def fill(self, end: int, step: int) -> None:
        """Record that `step` computes the tokens up to `end`."""
        size = self.pool.page_size
        for index in range(self.num_computed // size, -(-end // size)):
            node = self.nodes[index]
            node.num_filled = min(size, end - index * size)
            node.writer, node.step = self.sequence_id, step
        self.num_computed = end

    def grow(self) -> bool:
        """Add a page after the last, which is full. False if none is available."""
        self._share_full_pages()
        if not self.pool.num_available:
            return False
        self.nodes.append(self.pool.allocate())
        return True

    def report(self) -> tuple[int, list[PageId]]:
        """The entries that the runner needs to reach `num_computed`: the first index, the pages."""
        first, size = self.num_reported, self.pool.page_size
        self.num_reported = self.num_computed // size
        return first, [node.page for node in self.nodes[first : -(-self.num_computed // size)]]

    def release(self) -> None:
        """Give up every page, leaving what was computed in the cache."""
        self._share_full_pages()
        start = self.num_shared * self.pool.page_size
        if start < self.num_computed:
            self._list_first_private_page(self.tokens[start : self.num_computed])
        for node in reversed(self.nodes):
            self.pool.release(node)

    def _share_full_pages(self) -> None:
        size = self.pool.page_size
        for index in range(self.num_shared, self.num_computed // size):
            node, twin = self._list_first_private_page(
                self.tokens[index * size : (index + 1) * size]
            )
            if twin is not None:
                if twin.num_filled < size:  # its holders get our page and skip ahead
                    twin.page, node.page = node.page, twin.page
                    twin.num_filled, twin.writer = size, self.sequence_id
                self.pool.hold(twin)
                self.pool.drop(node)
                self.nodes[index] = twin
                self.num_reported = min(self.num_reported, index)
            self.num_shared += 1

    def _list_first_private_page(self, tokens: list[int]) -> tuple[Node, Node | None]:
        """Enter it in the tree as holding `tokens`. Returns it, and any sibling with that key."""
        node, key = self.nodes[self.num_shared], pack(tokens)
        parent = self.nodes[self.num_shared - 1] if self.num_shared else self.pool.root
        twin = parent.child(key)
        node.link(parent, key)
        node.num_filled, node.writer = len(tokens), self.sequence_id
        return node, twin
