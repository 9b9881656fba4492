"""The prefix cache's interface: match, lock, insert, evict."""

import time
from collections.abc import Callable, Iterator

from .keys import TOKEN_BYTES, pack
from .lease import Lease, PrefixMatch
from .owner import Owner
from .pool import PagePool
from .saver import Saver
from .spill import all_spills, spill_of, withhold
from .tier import KvTier, Spill
from .tree import Node


class PrefixCache:
    """Lends the pool's pages to sequences, and keeps what they computed for later ones.

    - `match` finds what the pool has of some tokens. It reserves nothing.
    - `lock` turns a match into a `Lease` on pages for all of those tokens, until `unlock`.
    - `insert` lets later matches find what a lease has computed since.
    - `evict` frees a page that nobody has locked, and offers its KV to the tier.

    Between calls every page is free, cached or locked, and whoever has locked a page has locked
    all before it. Namespaces share only the system prompt. Other folders read the counts of `pool`,
    and change the cache only through this class and through their leases.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        saver: Saver,
        tier: KvTier | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.pool = PagePool(num_pages, page_size, self.evict, clock)
        self._saver = saver
        self._tier = tier
        self.system_leases: list[Lease] = []  # ahead of the last, replaced ones that are still read

    def match(self, namespace: str, tokens: list[int], num_reusable: int) -> PrefixMatch:
        """Looks for whole pages among the first `num_reusable` tokens."""
        keys = self.pool.keys(tokens)
        whole = keys[: num_reusable // self.pool.page_size]
        root = self.pool.root(namespace, whole)
        return PrefixMatch(tokens, num_reusable, keys, root, list(root.descend(whole[root.base :])))

    def lock(self, match: PrefixMatch, sequence_id: int, owner: Owner, max_stored: int) -> Lease:
        """The pool must have `match.num_unlocked` pages available. Cached ones may be evicted."""
        pool, root, keys, size = self.pool, match.root, match.keys, self.pool.page_size
        for node in match.found:
            pool.lock(node, owner)
        pool.shares.note_activity(owner)
        root.num_leases += 1
        nodes = pool.system[: root.base] + match.found
        num_shared = max(len(nodes), min(match.num_reusable, max_stored) // size)
        parent = match.found[-1] if match.found else root
        if source := parent.closest(keys[len(nodes)])[0]:
            pool.touch(source)  # or the pages taken below might evict it before it is copied
        num_found = len(nodes)
        nodes += pool.allocate(owner, match.num_missing)
        for index in range(num_found, num_shared):
            nodes[index].link(parent, keys[index])
            parent = nodes[index]
        if (num_listed := min(size - 1, max_stored - num_shared * size)) > 0:
            # Listed under a short key, the first private page can be copied but not shared.
            nodes[num_shared].link(parent, keys[num_shared][: num_listed * TOKEN_BYTES])
        return Lease(
            pool,
            root,
            sequence_id,
            owner,
            match.tokens,
            match.num_reusable,
            max_stored,
            nodes,
            num_shared,
            num_computed=root.base * size,
        )

    def insert(self, lease: Lease, with_partial_page: bool = False) -> None:
        """A page that the tree already has is freed, and the lease gets the tree's in its place."""
        size, end = self.pool.page_size, min(lease.num_computed, lease.max_stored)
        for index in range(lease.num_shared, end // size):
            node, twin = _link_next(lease, lease.tokens[index * size : (index + 1) * size])
            if twin is not None:
                if twin.num_filled < size:  # its holders get our page and skip ahead
                    twin.page, node.page = node.page, twin.page
                    twin.num_filled, twin.writer = size, lease.sequence_id
                self.pool.lock(twin, lease.owner)
                self.pool.drop(node)
                lease.nodes[index] = twin
                lease.num_reported = min(lease.num_reported, index)
            lease.num_shared += 1
        if with_partial_page and (start := lease.num_shared * size) < end:
            _link_next(lease, lease.tokens[start:end])

    def unlock(self, lease: Lease) -> None:
        """End a lease. What it computed stays cached, and its other pages are freed."""
        self.insert(lease, with_partial_page=True)
        unlock, user = self.pool.unlock, lease.owner.user
        for node in reversed(lease.locked):
            unlock(node, user)
        self.pool.shares.note_activity(lease.owner)
        self.pool.num_releases += 1
        lease.root.num_leases -= 1
        if not self.pool.is_current(lease.root):
            self._release_old_system_prompts()

    def evict(self) -> None:
        """There must be a cached page. The pool calls this whenever it has none free."""
        victim = self.pool.victim()
        if self._tier:
            if spill := spill_of(self.pool, victim, self._tier.block_tokens):
                self._tier.store(spill)
            self._saver.note_eviction(victim.page)
        self.pool.drop_cached(victim)

    def clear(self) -> None:
        """Free every cached page, and offer none to the tier."""
        while self.pool.num_cached:
            self.pool.drop_cached(self.pool.victim())

    def invalidate(self, lease: Lease) -> None:
        """Its sequence's logits were not finite: hide the KV that may be to blame from matches."""
        self.pool.invalidate(lease.root, lease.tokens, writer=lease.sequence_id)

    def pin(self, lease: Lease) -> None:
        """Count a lease's pages as pinned, and no longer against any user."""
        for node in lease.locked:
            self.pool.pin(node, 1)
        self.pool.num_releases += 1  # whoever waits for these pages can now make them give way

    def unpin(self, lease: Lease) -> None:
        """Also unlocks it."""
        for node in lease.locked:
            self.pool.pin(node, -1)
        self.unlock(lease)
        self.pool.shares.note_unpinned(lease.owner.tenant)

    def set_system_prompt(self, lease: Lease) -> None:
        """Pin it, and let every namespace read it. The old one stays until no lease reads it."""
        self.pin(lease)
        self.pool.system = lease.nodes
        self.system_leases.append(lease)
        self.pool.num_system_pages = len({n for each in self.system_leases for n in each.nodes})
        self._release_old_system_prompts()

    def is_misplaced(self, lease: Lease) -> bool:
        """Whether its tokens are looked up elsewhere, since the system prompt has changed."""
        whole = self.pool.keys(lease.tokens)[: lease.num_reusable // self.pool.page_size]
        return self.pool.root(lease.namespace, whole) is not lease.root

    def num_within_reach(self, tenant: str) -> int:
        """The pages that one of its sequences can have at no other tenant's lasting cost."""
        pool = self.pool
        if self._tier_keeps_others(tenant):
            return pool.num_usable - pool.shares.num_in_use_by_others(tenant)
        return pool.num_usable_by(tenant)

    def pinned_within_reach(self, tenant: str) -> dict[str, int]:
        """Those of them that other tenants have pinned."""
        shares, is_kept = self.pool.shares, self._tier_keeps_others(tenant)
        pinned = shares.pinned_by_others(tenant)
        return {other: pinned[other] for other in pinned if is_kept or shares.is_absent(other)}

    def withhold(self, namespace: str, tokens: list[int], position: int) -> None:
        """Offer the tier nothing of `tokens` after `position`, unless they are used again."""
        if self._tier is None or position == len(tokens):
            return
        match, size = self.match(namespace, tokens, len(tokens)), self.pool.page_size
        num_whole = match.root.base + len(match.found)
        rest = b"".join(match.keys[num_whole : num_whole + 1])
        end = len(tokens) + -len(tokens) % self._tier.block_tokens
        start = max(position // size - match.root.base, 0)
        withhold([match.root, *match.found], rest, start, end // size - num_whole)

    def spills(self) -> Iterator[Spill]:
        """All that is cached and was not offered to the tier yet, roughly in eviction's order."""
        return all_spills(self.pool, self._tier.block_tokens) if self._tier else iter(())

    def _tier_keeps_others(self, tenant: str) -> bool:
        num_pages = self.pool.num_usable - self.pool.num_usable_by(tenant)
        return self._tier is not None and self._tier.can_keep(num_pages * self.pool.page_size)

    def _release_old_system_prompts(self) -> None:
        pool = self.pool
        read = {root.anchor for root in pool.roots.values() if root.num_leases}
        read.difference_update(pool.system)
        for lease in self.system_leases[:-1]:
            if read.isdisjoint(lease.nodes):
                self.system_leases.remove(lease)
                self.unpin(lease)
                pool.num_system_pages = len({n for each in self.system_leases for n in each.nodes})


def _link_next(lease: Lease, tokens: list[int]) -> tuple[Node, Node | None]:
    """Enter its first private page in the tree. Returns that, and any sibling with the same key."""
    node, parent, key = lease.nodes[lease.num_shared], lease.parent(lease.num_shared), pack(tokens)
    twin = parent.child(key)
    node.link(parent, key)
    node.num_filled, node.writer = len(tokens), lease.sequence_id
    return node, twin
