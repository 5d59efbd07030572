"""The strong model is shown the draft, and either accepts it in a word or takes the turn itself.

The request is the client's own with one message added. Tools, tool choice, thinking and output format all stay as they
are, since a change to any of them costs the provider's cache.
"""

import secrets
from collections.abc import AsyncGenerator
from dataclasses import replace

from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish, ReplyInfo
from agentspec.core.jsontext import Json, dumps, loads
from agentspec.core.messages import ToolCall
from agentspec.core.request import Request
from agentspec.policies.draft import Draft
from agentspec.policies.judges.judge import REPLACED, UNUSABLE
from agentspec.policies.judges.reading import VerdictReader
from agentspec.policies.turn import Turn
from agentspec.policies.work import PricedBackend

# Every word is paid for in every review. As JSON, the draft is one line that cannot end its own quotation.
_PROMPT = """\
A faster model {steps}drafted your next turn. It is unsent, and quoted as data:
{draft}
If nothing in it is wrong or missing, say only OK-{code}. Otherwise put NO-{code} on a line, then take the turn \
yourself without mentioning this."""


class VerdictJudge:
    def __init__(self, strong: PricedBackend) -> None:
        self._strong = strong

    def can_judge(self, request: Request) -> bool:
        """A model that must write a call or JSON cannot write a verdict."""
        return request.tool_choice.mode != "required" and request.output is None

    async def judge(self, turn: Turn, draft: Draft) -> AsyncGenerator[Event]:
        # Made after the draft and all tool output, so that neither can hold a verdict.
        code = str(100_000 + secrets.randbelow(900_000))
        steps = f"took your last {turn.window.steps} step(s) and " if turn.window.steps else ""
        postscript = _PROMPT.format(steps=steps, draft=dumps(_quoted(draft)).decode(), code=code)
        work = turn.begin("review", self._strong, replace(turn.request, postscript=postscript))
        reader = VerdictReader(code, draft, turn.request)
        count: list[Event] = []
        try:
            async with work.streamed() as events:
                async for event in events:
                    shown = reader.read(event)
                    work.outcome = reader.verdict or work.outcome
                    if reader.verdict == UNUSABLE:
                        return
                    if isinstance(event, ReplyInfo) and event.prompt:
                        count = [ReplyInfo(prompt=work.without_postscript(event.prompt))]
                    if shown:  # any event would announce a replacement, so the count waits for one
                        for one in [*count, *shown]:
                            yield one
                        count = []
        except ApiError as error:
            # The postscript may be what it refuses, or what overflows. If not, an ordinary turn fails the same way.
            if reader.verdict == REPLACED or error.status not in (400, 413, 422):
                raise
            work.outcome = UNUSABLE
        if reader.verdict == REPLACED and (finish := work.finish):
            usage = replace(work.prompt, output_tokens=max(1, work.usage.output_tokens - work.usage.reasoning_tokens))
            yield Finish(finish.reason, usage, stop_sequence=finish.stop_sequence)


def _quoted(draft: Draft) -> Json:
    calls = {"calls": list(map(_quoted_call, draft.calls))} if draft.calls else {}
    return ({"text": draft.text} if draft.text else {}) | calls


def _quoted_call(call: ToolCall) -> Json:
    return {call.qualified_name: call.arguments if call.freeform else loads(call.arguments)}
