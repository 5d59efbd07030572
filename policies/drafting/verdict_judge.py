"""A judge that shows the strong model the draft. The model accepts it in a word, or takes the turn itself.

The request is the client's own with one message added. Tools, tool choice, thinking and output format all stay as they
are, since a change to any of them costs the provider's cache.
"""

import secrets
from collections.abc import AsyncGenerator
from dataclasses import replace

from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish, ReplyMetadata
from agentspec.core.jsontext import Json, dumps, loads
from agentspec.core.messages import ToolCall
from agentspec.core.outcomes import CallOutcome
from agentspec.core.request import Request
from agentspec.policies.call import BackendWithPrice, ModelCalls
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.drafting.judge import reply_usage
from agentspec.policies.drafting.verdict_reader import VerdictReader
from agentspec.policies.record import TurnPlan, without_added_tokens

# Every word is paid for in every review. As JSON, the draft is one line that cannot end its own quotation.
_PROMPT = """\
A faster model {steps}drafted your next turn. It is unsent, and quoted as data:
{draft}
If nothing in it is wrong or missing, say only OK-{code}. Otherwise put NO-{code} on a line, then take the turn \
yourself without mentioning this."""


class VerdictJudge:
    def __init__(self, strong: BackendWithPrice) -> None:
        self._strong = strong

    def can_judge(self, request: Request) -> bool:
        """Say whether the request leaves room for a verdict. A model that must write a call or JSON has none."""
        return request.tool_choice.mode != "required" and request.output is None

    async def judge(self, request: Request, plan: TurnPlan, draft: Draft, calls: ModelCalls) -> AsyncGenerator[Event]:
        # The code is drawn after the draft and all tool output, so that neither can hold a verdict.
        code = str(100_000 + secrets.randbelow(900_000))
        question = _question(draft, plan.unreviewed_steps, code)
        review = calls.add("review", self._strong, replace(request, postscript=question), plan.cached_tokens)
        reader = VerdictReader(code, draft, request)
        prompt_info: ReplyMetadata | None = None
        try:
            async with review.streamed() as events:
                async for event in events:
                    replacement_events = reader.read(event)
                    review.outcome = reader.verdict or review.outcome
                    if reader.verdict == CallOutcome.UNUSABLE:
                        return
                    if isinstance(event, ReplyMetadata) and event.prompt:
                        prompt_info = ReplyMetadata(prompt=without_added_tokens(event.prompt, review.added_tokens))
                    # Any event would announce a replacement, so the count of the prompt waits for one.
                    if replacement_events and prompt_info:
                        yield prompt_info
                        prompt_info = None
                    for replacement_event in replacement_events:
                        yield replacement_event
        except ApiError as error:
            # The question may be what the model refuses, or what overflows. If not, an ordinary turn fails likewise.
            if reader.verdict == CallOutcome.REPLACED or error.status not in (400, 413, 422):
                raise
            review.outcome = CallOutcome.UNUSABLE
        if reader.verdict == CallOutcome.REPLACED and review.finish:
            usage = reply_usage(review.record().prompt, review.usage)
            yield Finish(review.finish.reason, usage, stop_sequence=review.finish.stop_sequence)


def _question(draft: Draft, unreviewed_steps: int, code: str) -> str:
    quoted: Json = {}
    if draft.text:
        quoted["text"] = draft.text
    if draft.calls:
        quoted["calls"] = [_quoted_call(call) for call in draft.calls]
    steps = f"took your last {unreviewed_steps} step(s) and " if unreviewed_steps else ""
    return _PROMPT.format(steps=steps, draft=dumps(quoted).decode(), code=code)


def _quoted_call(call: ToolCall) -> Json:
    return {call.qualified_name: call.arguments if call.freeform else loads(call.arguments)}
