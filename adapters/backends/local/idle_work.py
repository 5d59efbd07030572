"""Tells the engine what each conversation's next prompt will hold, while its client is away."""

import asyncio
import logging
from contextvars import Context
from dataclasses import dataclass, field

from agentspec.adapters.backends.local.next_prompt import next_prompt_start
from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.core.messages import ReplyPart, ToolCall
from agentspec.core.request import Request
from agentspec.engine.idle import GRACE_SECONDS, expected_prompt
from agentspec.engine.sequence import Sequence
from agentspec.engine.thread import EngineThread

log = logging.getLogger(__name__)

_MAX_CONVERSATIONS = 32
_MAX_CHARACTERS_PER_TOKEN = 16


@dataclass(eq=False, slots=True)
class _PausedConversation:
    request: Request
    reply: list[ReplyPart]
    task: asyncio.Task[None] = field(init=False)
    expected: Sequence | None = None

    def is_continued_by(self, request: Request) -> bool:
        earlier = self.request.messages
        return request.caller == self.request.caller and request.messages[: len(earlier)] == earlier


class IdleWorkPlanner:
    """Gives the engine an expected prompt after each reply, and takes it back when the real one comes."""

    def __init__(self, prompt_builder: PromptBuilder, thread: EngineThread, window: int) -> None:
        self._prompt_builder = prompt_builder
        self._thread = thread
        self._window = window
        self._paused: list[_PausedConversation] = []

    def note_request(self, request: Request) -> None:
        for conversation in list(self._paused):
            if conversation.is_continued_by(request):
                self._drop(conversation)

    def note_reply(self, request: Request, reply: list[ReplyPart]) -> None:
        """Begin to prepare for the request that follows a finished reply."""
        # No conversation keeps the answer to a postscript, and a client joins a prefill to its rest in its own way.
        is_prefilled = any(message.role == "assistant" for message in request.messages[-1:])
        if request.postscript or is_prefilled:
            return
        conversation = _PausedConversation(request, reply)
        conversation.task = asyncio.create_task(self._prepare(conversation), context=Context())
        self._paused.append(conversation)
        if len(self._paused) > _MAX_CONVERSATIONS:
            self._drop(self._paused[0])

    def close(self) -> None:
        for conversation in list(self._paused):
            self._drop(conversation)

    async def _prepare(self, conversation: _PausedConversation) -> None:
        """Expect the prompt up to the first result, and then more of it as each prefetched result comes."""
        # A client that comes straight back should not have to share the interpreter with this.
        await asyncio.sleep(GRACE_SECONDS)
        prefetched_result = conversation.request.prefetched_result
        calls = [part for part in conversation.reply if isinstance(part, ToolCall)]
        results: list[str] = []
        try:
            await self._expect(conversation, results)
            for call in calls:
                result = await prefetched_result(call) if prefetched_result else None
                if result is None or len(result) > _MAX_CHARACTERS_PER_TOKEN * self._window:
                    return
                results.append(result)
                await self._expect(conversation, results)
        except Exception:  # a template may refuse the next turn, which is the next request's to report
            log.debug("The next prompt could not be worked out", exc_info=True)

    async def _expect(self, conversation: _PausedConversation, results: list[str]) -> None:
        request = conversation.request
        tokens = await asyncio.to_thread(next_prompt_start, self._prompt_builder, request, conversation.reply, results)
        if len(tokens) < self._window:
            self._withdraw(conversation)
            conversation.expected = expected_prompt(tokens, request.caller)
            self._thread.expect(conversation.expected)

    def _drop(self, conversation: _PausedConversation) -> None:
        self._paused.remove(conversation)
        conversation.task.cancel()
        self._withdraw(conversation)

    def _withdraw(self, conversation: _PausedConversation) -> None:
        if conversation.expected:
            self._thread.cancel(conversation.expected)
