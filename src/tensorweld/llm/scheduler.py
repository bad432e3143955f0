"""Continuous batching. Whichever thread waits for a token runs the next step, for all sequences."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorweld.llm.drafting import ROWS_WITH_DRAFTS, StepCosts
from tensorweld.llm.engine import Engine, Span
from tensorweld.llm.pages import PagePool
from tensorweld.llm.requests import Request

MOST_RUNNING = 32
"""Further sequences wait, in the order in which they came."""


class _Share(NamedTuple):
    """A request's part in a step."""

    request: Request
    tokens: int
    draft: list[int]

    @property
    def span(self) -> Span:
        request, start = self.request, self.request.computed
        ids = request.tokens[start : start + self.tokens] + self.draft
        scored = request.scored(self.tokens) + len(self.draft)
        return Span(ids, start, [x.number for x in request.pages], scored, request.prompt_length)


class Scheduler:
    def __init__(self, engine: Engine[Any]) -> None:
        self._engine, self._limits = engine, engine.limits
        self.pool = PagePool(engine.limits, engine.settings.retained)
        self._costs = StepCosts()
        self._arrivals: deque[Request] = deque()
        self._requests: list[Request] = []
        self._turn, self._is_stepping = threading.Condition(), False

    def submit(self, request: Request) -> None:
        if not request.is_submitted:
            request.is_submitted = True
            self._arrivals.append(request)

    def wait(self, request: Request) -> None:
        """Until it has output, or is done."""
        self.submit(request)
        while not (request.has_output or request.is_done):
            is_ours = False
            try:
                with self._turn:
                    if self._is_stepping:
                        self._turn.wait()
                        continue
                    is_ours = self._is_stepping = True
                self._step()
            finally:
                if is_ours:
                    with self._turn:
                        self._is_stepping = False
                        self._turn.notify_all()

    def _step(self) -> None:
        while self._arrivals:
            self._requests.append(self._arrivals.popleft())
        self._retire()
        if shares := self._plan():
            self._run(shares)
        self._retire()

    def _retire(self) -> None:
        for request in [x for x in self._requests if x.is_done]:
            self.pool.release(request.pages)
            self._requests.remove(request)

    def _plan(self) -> list[_Share]:
        """Each sequence that is decoding has a token, and prompts have the rest of the step."""
        ready = [x for x in self._requests if not x.is_paused][:MOST_RUNNING]
        ready = ready[: self._limits.step_scored]
        tokens, scored = self._limits.step_tokens, self._limits.step_scored
        set_aside = sum(map(_is_decoding, ready))
        shares: list[_Share] = []
        for request in ready:
            kept = _is_decoding(request)
            set_aside -= kept
            room = tokens - set_aside
            if not request.pages and (room < self._limits.granule or not self._admit(request)):
                continue
            count = len(request.tokens) - request.computed
            if request.scored(count) > 1:
                room = min(room, scored - set_aside)
            if count > room:
                count = room - room % self._limits.granule
            if count > 0 and request.scored(count) <= scored - set_aside:
                if not self._reserve(request, request.computed + count):
                    break
                shares.append(_Share(request, count, []))
                tokens, scored = tokens - count, scored - request.scored(count)
        return self._with_drafts(shares)

    def _with_drafts(self, shares: list[_Share]) -> list[_Share]:
        rows = sum(share.tokens for share in shares)
        for request, count, draft in shares:
            if rows < ROWS_WITH_DRAFTS and _is_decoding(request):
                found = request.draft(ROWS_WITH_DRAFTS - rows, partial(self._costs.of_more, rows))
                end = request.computed + count + len(found)
                if found and self._missing(request, end) <= self.pool.available:
                    self._reserve(request, end)
                    draft += found
                    rows += len(found)
        return shares

    def _missing(self, request: Request, length: int) -> int:
        return -(-length // self._limits.page_tokens) - len(request.pages)

    def _admit(self, request: Request) -> bool:
        """If all its tokens have room, and each older sequence has a page to grow into."""
        older = self._requests[: self._requests.index(request)]
        older = [x for x in older if not x.is_paused]
        if any(not x.pages for x in older):
            return False
        if request.reuses and self._engine.can_share(request.prompt_length):
            request.pages, request.computed = self.pool.match(request.tokens[:-1])
        growth = sum(self._missing(x, len(x.tokens)) + 1 for x in older)
        if not self._make_room(request, self._missing(request, len(request.tokens)) + growth):
            self._preempt(request)
            return False
        if request.reused is None:
            request.reused = request.computed
        return True

    def _reserve(self, request: Request, length: int) -> bool:
        missing = self._missing(request, length)
        if missing > 0 and not self._make_room(request, missing):
            return False
        for _ in range(missing):
            self.pool.extend(request.pages)
        return True

    def _make_room(self, request: Request, pages: int) -> bool:
        """At the cost of sequences that nobody is reading, and then of younger ones."""
        at = self._requests.index(request)
        victims = self._requests[at + 1 :] + [x for x in self._requests if x.is_paused]
        while self.pool.available < pages and victims:
            self._preempt(victims.pop())
        return self.pool.available >= pages

    def _preempt(self, request: Request) -> None:
        """It will find what is left of its pages in the cache, and compute the rest again."""
        self.pool.release(request.pages)
        request.computed = 0

    def _run(self, shares: Sequence[_Share]) -> None:
        began = time.perf_counter()
        try:
            results = self._engine.run([share.span for share in shares])
        except Exception as error:
            if len(shares) == 1:
                shares[0].request.error, shares[0].request.is_done = error, True
            for share in shares if len(shares) > 1 else ():  # Only the one at fault must fail.
                self._run([share])
            return
        seconds = time.perf_counter() - began
        self._costs.observe(sum(x.tokens + len(x.draft) for x in shares), seconds)
        for (request, count, draft), logits in zip(shares, results):
            try:
                request.advance(count, draft, logits, seconds)
            except Exception as error:
                request.error, request.is_done = error, True
            self._publish(request)

    def _publish(self, request: Request) -> None:
        """Only what a later prompt would compute in the same way, and so with the same bits."""
        end = request.computed
        if self._limits.granule > 1:
            end = min(end, request.prompt_length) * request.reuses
        if self._engine.can_share(request.prompt_length):
            self.pool.publish(request.pages, request.tokens, end)


def _is_decoding(request: Request) -> bool:
    return bool(request.pages) and request.computed + 1 == len(request.tokens)
