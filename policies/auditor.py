"""Checks a sample of turns after the client has its reply, within a daily budget."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import replace

from agentspec.config import CascadeSettings, ReviewSettings
from agentspec.core.errors import ApiError
from agentspec.core.messages import ToolCall
from agentspec.policies.books import Books
from agentspec.policies.draft import Draft
from agentspec.policies.drafter import Drafter
from agentspec.policies.judges.judge import ACCEPTED, Judge
from agentspec.policies.rules import Rules
from agentspec.policies.sampling import TurnSampler
from agentspec.policies.turn import Turn

log = logging.getLogger(__name__)

# This also bounds how far the budget can be overrun.
_MAX_OPEN = 2


class Auditor:
    def __init__(
        self,
        name: str,
        settings: CascadeSettings | ReviewSettings,
        rules: Rules,
        drafter: Drafter,
        judge: Judge,
        books: Books,
    ) -> None:
        self._name = name
        self._settings = settings
        self._rules = rules
        self._drafter = drafter
        self._judge = judge
        self._books = books
        self._sampler = TurnSampler(settings.sampled_share)
        self._open: set[asyncio.Task[None]] = set()

    def consider(self, turn: Turn) -> None:
        """Takes a turn whose draft went out unreviewed, or one that the strong model answered in shadow mode."""
        if turn.unreviewed and not self._judge.can_judge(turn.request):
            return
        picked = self._sampler.picks() or (turn.retrying and self._settings.sampled_share > 0)
        if picked and len(self._open) < _MAX_OPEN:
            self._open.add(task := asyncio.create_task(self._check(turn)))
            task.add_done_callback(self._open.discard)

    async def aclose(self) -> None:
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def _check(self, turn: Turn) -> None:
        draft = turn.unreviewed
        if await self._books.budget_used() >= self._settings.daily_budget:
            return
        if draft is None and turn.reason != "shadow":
            self._books.enter_undraftable(turn)
            return
        span = turn.span.child("audit", self._name)
        # After an answer, the strong model has just been sent this very prompt.
        seen = turn.window if draft else replace(turn.window, cached_tokens=turn.works["answer"].usage.input_tokens)
        check = Turn(turn.request, seen, turn.plan, span, turn.route)
        agreed = None
        try:
            agreed = await (self._is_accepted(check, draft) if draft else self._rehearse(check, turn))
        except ApiError as error:
            log.warning("A sampled check of %r failed: %r", self._name, error.message)
        finally:
            self._books.enter_check(check, turn, agreed)

    async def _rehearse(self, check: Turn, turn: Turn) -> bool | None:
        assert check.plan is not None
        if isinstance(draft := await self._drafter.draft(check), str):
            check.reason = draft
            return None
        check.route = self._rules.route(check.request, check.plan, draft)
        unheld = check.route.unreviewed_path is not None
        if unheld and draft.makes([part for part in turn.reply if isinstance(part, ToolCall)]):
            return True
        if self._judge.can_judge(check.request):
            return await self._is_accepted(check, draft)
        if unheld and check.route.reads:
            return False
        check.route = None
        check.reason = "cannot be judged"
        return None

    async def _is_accepted(self, check: Turn, draft: Draft) -> bool:
        async with aclosing(self._judge.judge(check, draft)) as replacement:
            await anext(replacement, None)  # nobody would read the rest
        return check.verdict == ACCEPTED
