"""Who holds each page of the KV cache, and a radix tree of their tokens for reusing prefixes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorweld.llm.engine import Limits


@dataclass(eq=False)
class Page:
    number: int
    parent: Page | None
    tokens: list[int] = field(default_factory=list)
    """Those whose keys and values it holds, and that another sequence may reuse."""
    children: set[Page] = field(default_factory=set)
    users: int = 1


class PagePool:
    """Only a full page is shared. Pages that nobody uses stay cached, and the oldest go first.

    It takes memory for more than `retained` tokens only while sequences use that many.
    """

    def __init__(self, limits: Limits, retained: int) -> None:
        self._limits, self._most_idle = limits, -(-retained // limits.page_tokens)
        self._root = Page(-1, None)
        self._idle: dict[Page, None] = {}
        """In order of release, which puts each page before its parent."""
        self._free: list[int] = []
        self.touched = 0
        """The lowest free number is taken first, so only so many pages have ever taken memory."""

    @property
    def available(self) -> int:
        return self._limits.pages - self.touched + len(self._free) + len(self._idle)

    def match(self, tokens: list[int]) -> tuple[list[Page], int]:
        """Take the pages with the longest cached prefix of these tokens, and give its length."""
        size, level, length = self._limits.page_tokens, [self._root], 0
        # Sequences that ran side by side may have left equal pages, so a level has all that match.
        while True:
            own = tokens[length : length + size]
            children = [page for parent in level for page in parent.children]
            if len(own) < size or not (same := [x for x in children if x.tokens == own]):
                break
            level, length = same, length + size
        # A last page is taken over, unless most of its tokens would be lost.
        last, more = level[0], 0
        for page in children:
            if not page.users and not page.children:
                common = _common_length(page.tokens, own)
                common -= common % self._limits.granule
                if common > more and 2 * common >= len(page.tokens):
                    last, more = page, common
        if more:
            del last.tokens[more:]
        path = []
        while last.parent:
            self._idle.pop(last, None)
            last.users += 1
            path.append(last)
            last = last.parent
        return path[::-1], length + more

    def extend(self, path: list[Page]) -> None:
        """Add an empty page. One must be available."""
        is_full = self.touched >= min(self._most_idle, self._limits.pages)
        if is_full and self._idle and not self._free:
            self._drop(next(iter(self._idle)))
        if not self._free:
            self._free.append(self.touched)
            self.touched += 1
        parent = path[-1] if path else self._root
        path.append(Page(heapq.heappop(self._free), parent))
        parent.children.add(path[-1])

    def publish(self, path: Sequence[Page], tokens: list[int], end: int) -> None:
        """Record that the pages now hold `tokens[:end]`."""
        size = self._limits.page_tokens
        for at in reversed(range(-(-end // size))):
            if len(held := path[at].tokens) == size:
                break
            held += tokens[at * size + len(held) : min(end, (at + 1) * size)]

    def release(self, path: list[Page]) -> None:
        while path:
            page = path.pop()
            page.users -= 1
            if not page.users:
                self._idle[page] = None
                if not page.tokens:
                    self._drop(page)
        while len(self._idle) > self._most_idle:
            self._drop(next(iter(self._idle)))

    def _drop(self, page: Page) -> None:
        assert page.parent and not page.children
        del self._idle[page]
        page.parent.children.remove(page)
        heapq.heappush(self._free, page.number)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (x, y) in enumerate(zip(first, second)) if x != y)
    return next(differing, min(len(first), len(second)))
