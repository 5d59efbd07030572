"""A weak model drafts, and a strong one has the last word: the flow that the cascade and step review share."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from agentspec.config import CascadeSettings, ReviewSettings
from agentspec.core.backend import count_tokens, embed
from agentspec.core.events import PATH_HEADER, REASON_HEADER, Event, Finish, PartEnd, ReplyInfo, Usage
from agentspec.core.messages import OpaquePart
from agentspec.core.reply import whole_part
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.policies.auditor import Auditor
from agentspec.policies.books import Books
from agentspec.policies.draft import Draft
from agentspec.policies.drafter import Drafter
from agentspec.policies.governor import DraftGovernor
from agentspec.policies.judges.judge import ACCEPTED, REJECTED, REPLACED, Judge
from agentspec.policies.judges.score import ScoreJudge
from agentspec.policies.judges.verdict import VerdictJudge
from agentspec.policies.rules import Rules
from agentspec.policies.turn import Turn
from agentspec.policies.window import AuthorLog
from agentspec.policies.work import PricedBackend
from agentspec.state.shared import SharedRecord
from agentspec.state.store import Store
from agentspec.telemetry.ledger import SavingsLedger

_STRONG = "strong"
_LOOK_BACK = 16


class Speculation:
    def __init__(
        self,
        name: str,
        settings: CascadeSettings | ReviewSettings,
        rules: Rules,
        weak: PricedBackend,
        strong: PricedBackend,
        store: Store,
        ledger: SavingsLedger,
    ) -> None:
        self._name = name
        self._settings = settings
        self._rules = rules
        self._weak = weak
        self._strong = strong
        self._ledger = ledger
        self._authors = AuthorLog(
            store, _LOOK_BACK + (settings.max_steps if isinstance(settings, ReviewSettings) else 0)
        )
        self._drafter = Drafter(weak, settings)
        self._judge: Judge = (
            ScoreJudge(strong, settings.min_odds) if settings.judge == "score" else VerdictJudge(strong)
        )
        # With other models, the old estimates would mislead.
        estimates = SharedRecord(store, "estimates", f"{name} {weak.entry.model} {strong.entry.model} {settings.judge}")
        measure = {"latency": "seconds", "cost": "cost"}[settings.optimize]
        # A model that scores is local. It checks a read for the price of that read's tokens, and a check after
        # the reply would use the same processors. But a wasted draft costs it about a whole turn.
        cautious = settings.judge == "score"
        self._governor = DraftGovernor(name, estimates, measure if settings.governor else None, cautious=cautious)
        self._books = Books(name, settings.mode, strong, self._governor, ledger)
        self._auditor = Auditor(name, settings, rules, self._drafter, self._judge, self._books)

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        turn = await self._begin(request)
        finish = None
        try:
            async with aclosing(self._answer(turn)) as events:
                async for event in events:
                    if isinstance(event, Finish):
                        finish = event
                        continue
                    turn.reply += [event.part] if isinstance(event, PartEnd) else []
                    yield event
            if finish is None:
                raise RuntimeError("a backend ended its stream without a Finish")
            await self._note_author(turn)
        except BaseException:
            self._books.enter_unanswered(turn)
            raise
        self._books.enter(turn)
        # Only now, since a check is set against what its turn saved.
        if turn.unreviewed or self._settings.mode == "shadow":
            self._auditor.consider(turn)
        yield replace(finish, attempts=tuple(work.attempt for work in turn.works.values()), path=turn.path)

    async def count_tokens(self, request: Request) -> int | None:
        return await count_tokens(self._strong.backend, request)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await embed(self._strong.backend, replace(request, by_name=False))

    async def aclose(self) -> None:
        """Its members are entries of their own, and are closed as such."""
        await self._auditor.aclose()
        await self._governor.aclose()
        await self._ledger.aclose()

    async def _begin(self, request: Request) -> Turn:
        await self._governor.refresh()
        window = await self._authors.window(request)
        if self._settings.mode == "live":
            request = replace(request, unseen_turns=window.steps + 1)
        span = request.span.child("turn", self._name)
        return Turn(request, window, self._rules.plan(request, window), span)

    async def _answer(self, turn: Turn) -> AsyncGenerator[Event]:
        draft = self._reason_not_to_draft(turn) or await self._drafter.draft(turn)
        if isinstance(draft, str):
            turn.reason = draft
        else:
            async with aclosing(self._from_draft(turn, draft)) as events:
                async for event in events:
                    yield event
            if turn.path:
                return
        yield self._announced(turn, self._rules.rejected_path if turn.verdict == REJECTED else _STRONG)
        work = turn.begin("answer", self._strong, turn.request)
        async with work.streamed() as events:
            async for event in events:
                yield event
        work.outcome = "used"

    def _reason_not_to_draft(self, turn: Turn) -> str | None:
        if turn.plan is None:
            return "routed"
        if not _can_be_drafted(turn.request):
            return "cannot be drafted"
        if not (turn.plan.may_go_unreviewed or self._judge.can_judge(turn.request)):
            return "cannot be judged"
        if obstacle := self._drafter.obstacle(turn.request):
            return obstacle
        if self._settings.mode == "shadow":
            return "shadow"
        decision = self._governor.decide(turn.plan.kind)
        turn.retrying = decision == "retry"
        return {"losing": "drafting loses here", "timing": "timing the strong model"}.get(decision)

    async def _from_draft(self, turn: Turn, draft: Draft) -> AsyncGenerator[Event]:
        """A whole reply, or nothing if the strong model has to take an ordinary turn."""
        assert turn.plan is not None
        route = self._rules.route(turn.request, turn.plan, draft)
        if route.reads and not self._governor.trusts_reads:
            route = replace(route, unreviewed_path=None)
        turn.route = route
        if route.unreviewed_path:
            draft = turn.unreviewed = replace(draft, text="") if route.reads else draft
            for event in self._released(turn, draft, route.unreviewed_path, turn.works["draft"].prompt):
                yield event
            return
        if not self._judge.can_judge(turn.request):
            turn.reason = "cannot be judged"
            return
        async with aclosing(self._judge.judge(turn, draft)) as replacement:
            async for event in replacement:
                if not turn.path:
                    yield self._announced(turn, self._rules.rejected_path)
                yield event
        if turn.verdict == ACCEPTED:
            for event in self._released(turn, draft, ACCEPTED, turn.works["review"].prompt):
                yield event
        elif turn.verdict not in (REJECTED, REPLACED):
            turn.reason = "verdict unusable"

    def _released(self, turn: Turn, draft: Draft, path: str, prompt: Usage) -> Iterator[Event]:
        work = turn.works["draft"]
        work.outcome = ACCEPTED if path == ACCEPTED else "unreviewed"
        yield self._announced(turn, path)
        yield ReplyInfo(prompt=prompt)
        for part in draft.parts:
            yield from whole_part(part)
        # Agents compact on usage, so it describes the conversation and not the sum of the attempts.
        usage = replace(prompt, output_tokens=max(1, work.usage.output_tokens - work.usage.reasoning_tokens))
        yield Finish("tool_calls" if draft.calls else "stop", usage, stop_sequence=draft.finish.stop_sequence)

    def _announced(self, turn: Turn, path: str) -> ReplyInfo:
        turn.path = path
        return ReplyInfo({PATH_HEADER: path} | ({REASON_HEADER: turn.reason} if turn.reason else {}))

    async def _note_author(self, turn: Turn) -> None:
        """Before the client can send its next turn."""
        strong = turn.strong_work
        if strong and strong.role == "answer" and strong.finish and strong.finish.path:
            return  # The strong side is a policy too. It has noted who wrote the reply, and that may be its weak model.
        author = self._strong if strong and turn.verdict != ACCEPTED else self._weak
        strong_saw = strong.prompt.input_tokens if strong else None
        await self._authors.note(turn.request.caller, turn.window, turn.reply, author.model(turn.request), strong_saw)


def _can_be_drafted(request: Request) -> bool:
    """Not if it asks for the strong model's own tokens, or if asking twice could do something twice."""
    own_tokens = request.logprobs is not None or request.sampling.logit_bias or request.max_tokens == 0
    continues = not request.messages or request.messages[-1].role == "assistant"
    acts = any(isinstance(tool, OpaquePart) and tool.acts for tool in request.tools)
    return not (own_tokens or continues or acts or request.postscript)
