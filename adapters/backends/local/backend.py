"""The local engine as a backend."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import TypeVar

from agentspec.adapters.backends.local.completion import CompletionDetokenizer, prompt_tokens
from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.detokenizer import ReplyDetokenizer
from agentspec.adapters.backends.local.earlier_replies import DraftingReplyCache
from agentspec.adapters.backends.local.idle_work import IdleWorkPlanner
from agentspec.adapters.backends.local.phases import PrefillDecodeTracer
from agentspec.adapters.backends.local.prompt import PromptBuilder, TokenizedPrompt
from agentspec.core.backend import ReplyScore
from agentspec.core.errors import ApiError, ContextOverflowError, DeviceLostError, InvalidRequestError, QueueFullError
from agentspec.core.estimate import estimate_tokens
from agentspec.core.events import Event, Finish, ModelAttempt, PartEnd, ReplyMetadata, Usage
from agentspec.core.messages import Message, ReplyPart
from agentspec.core.request import CompletionPrompts, ForkProbePrefix, Request
from agentspec.core.spans import Span
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.engine import Engine, ForkDroppedError, StepFailure, StepOutput
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.thread import EngineThread

T = TypeVar("T")

_MAX_WINDOWS_TO_TOKENIZE = 16
_STRONGEST_PENALTY = 100


class LocalBackend:
    """Answers requests with a model that runs in this process, on the engine's own thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt_builder: PromptBuilder,
        engine: Engine,
        history: DraftingReplyCache | None,
        max_queue: int,
        on_fault: Callable[[str], object],
        *,
        idle_prefill: bool,
    ) -> None:
        """Wrap a loaded engine. `on_fault` is told of a failure that only a restart mends."""
        self.engine = engine
        self._max_queue = max_queue
        self._on_fault = on_fault
        self._open_requests = 0
        self.window = min(checkpoint.context_window, engine.memory.capacity)
        self._checkpoint = checkpoint
        self._prompt_builder = prompt_builder
        self._history = history
        self._defaults = checkpoint.generation if checkpoint.generation.get("do_sample") else {}
        self._constraints = GrammarCompiler(prompt_builder, checkpoint.vocabulary_size)
        self._thread = EngineThread(engine)
        self._idle_work = None
        if idle_prefill and engine.memory.takes_idle_work:
            self._idle_work = IdleWorkPlanner(prompt_builder, self._thread, self.window)
        self._forkable_replies: dict[str | None, tuple[Sequence, ReplyDetokenizer]] = {}

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        if request.probe:
            return self._probe(request, request.probe)
        return self._queued_reply(request)

    async def _queued_reply(self, request: Request) -> AsyncGenerator[Event]:
        with self._queue_slot():
            events = self._complete(request, request.completion) if request.completion else self._reply(request)
            async with aclosing(events):
                async for event in events:
                    yield event

    @contextmanager
    def _queue_slot(self) -> Iterator[None]:
        waiting = self._open_requests - len(self.engine.scheduler.running)
        if waiting >= self._max_queue:
            raise QueueFullError(self._checkpoint.name, waiting)
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def _reply(self, request: Request) -> AsyncGenerator[Event]:
        started = time.perf_counter()
        if self._idle_work:
            self._idle_work.note_request(request)
        prompt, sequence = await asyncio.to_thread(self._prepare, request)
        if self._history:
            sequence.earlier_replies = await self._history.of(request.caller)
        detokenizer = ReplyDetokenizer(request, prompt, self._prompt_builder)
        # A long prefill outlasts the wait for a stream's headers, so the count goes ahead of it.
        yield ReplyMetadata(prompt=Usage(sequence.prompt_length))
        if request.fork_id:
            self._forkable_replies[request.fork_id] = (sequence, detokenizer)
        parts: list[ReplyPart] = []
        try:
            async with aclosing(self._run(sequence, request.span)) as steps:
                while detokenizer.reason is None:
                    step = await anext(steps)
                    if sequence.reused and not detokenizer.usage.output_tokens:
                        yield ReplyMetadata(prompt=Usage(sequence.prompt_length, cached_tokens=sequence.reused))
                    for event in detokenizer.read(step):
                        if isinstance(event, PartEnd):
                            parts.append(event.part)
                        yield event
        finally:
            self._forkable_replies.pop(request.fork_id, None)

        if self._history:
            self._history.add(sequence, detokenizer.usage.output_tokens)
        if request.tool_choice.mode == "required" and detokenizer.reason == "stop":
            problem = "did not write the tool call that tool_choice requires. A larger model is more likely to"
            raise ApiError(f"{self._checkpoint.name} {problem}.", 500)
        if self._idle_work and detokenizer.reason != "length":
            self._idle_work.note_reply(request, parts)
        attempt = ModelAttempt(self._checkpoint.name, detokenizer.usage, time.perf_counter() - started)
        yield Finish(detokenizer.reason, detokenizer.usage, (attempt,), detokenizer.stop_sequence)

    async def _complete(self, request: Request, completion: CompletionPrompts) -> AsyncGenerator[Event]:
        started = time.perf_counter()
        (prompt,) = completion.prompts
        if self._is_far_too_long(request):
            raise self._overflow(f"about {estimate_tokens(request)}")
        vocabulary = self._prompt_builder.vocabulary
        tokens = await asyncio.to_thread(prompt_tokens, prompt, vocabulary, self._checkpoint.vocabulary_size)
        sequence = self._plain_sequence(request, tokens)
        detokenizer = CompletionDetokenizer(request, len(tokens), vocabulary)
        if completion.echo:
            for event in detokenizer.echo(prompt):
                yield event
        async with aclosing(self._run(sequence, request.span)) as steps:
            while detokenizer.reason is None:
                for event in detokenizer.read(await anext(steps)):
                    yield event
        attempt = ModelAttempt(self._checkpoint.name, detokenizer.usage, time.perf_counter() - started)
        yield Finish(detokenizer.reason, detokenizer.usage, (attempt,))

    async def _probe(self, request: Request, probe: ForkProbePrefix) -> AsyncGenerator[Event]:
        """Guess a reply's tool call with a second sequence that shares the reply's KV.

        Whatever that sequence writes becomes the reply's draft.
        """
        parent, reply = self._forkable_replies.get(request.fork_id, (None, None))
        if parent and reply and not reply.calling:
            so_far = parent.tokens[: parent.prompt_length + reply.usage.output_tokens].tolist()
            prompt = self._prompt_builder.forked(request, probe, so_far)
            if len(prompt.tokens) < self.window:
                fork = await asyncio.to_thread(self._sequence, request, prompt)
                fork.earlier_replies = parent.earlier_replies
                detokenizer = ReplyDetokenizer(request, prompt, self._prompt_builder)
                fork.parent = parent
                hint = self._prompt_builder.vocabulary.encode(prompt.begun)
                async with aclosing(self._run(fork, request.span)) as steps:
                    async for step in steps:
                        hint = hint + [pick.token for pick in step.picks]
                        parent.hint = hint
                        for event in detokenizer.read(step):
                            yield event
                        if detokenizer.reason is not None:
                            break
        yield Finish("stop", Usage())

    async def count_tokens(self, request: Request) -> int | None:
        if self._is_far_too_long(request):
            return None
        return len((await asyncio.to_thread(self._prompt_builder.prompt, request)).tokens)

    async def context_window(self, model: str) -> int | None:
        return self.window

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        if self._is_far_too_long(request):
            return None
        prompt, written = await asyncio.to_thread(self._prompt_builder.with_reply, request, reply)
        if not (prompt and written) or len(prompt) + len(written) >= self.window:
            return None
        sequence = Sequence(prompt + written, TokenSampler(), 1, scope=request.caller, scored=len(written))
        with self._queue_slot():
            async with aclosing(self._run(sequence, request.span)) as steps:
                await anext(steps)
        return ReplyScore(tuple(sequence.odds), Usage(sequence.prompt_length, cached_tokens=sequence.reused or 0))

    async def aclose(self) -> None:
        if self._idle_work:
            self._idle_work.close()
        await asyncio.to_thread(self._thread.stop)
        if self._history:
            await self._history.aclose()

    async def _run(self, sequence: Sequence, span: Span) -> AsyncGenerator[StepOutput]:
        """Hand a sequence to the engine, and yield the output of each step until the caller stops reading."""
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[StepOutput | StepFailure] = asyncio.Queue()
        phases = PrefillDecodeTracer(span, sequence, self.engine.curve)
        self._thread.add(sequence, lambda result: loop.call_soon_threadsafe(results.put_nowait, result))
        try:
            while True:
                result = await results.get()
                if not isinstance(result, StepOutput):
                    break
                phases.record_step(result)
                yield result
            if isinstance(result.error, ForkDroppedError):
                return
            if isinstance(result.error, DeviceLostError):
                self._on_fault(str(result.error))
            raise ApiError(f"The local engine failed: {result.error}", 500) from result.error
        finally:
            self._thread.cancel(sequence)
            phases.end()

    def _is_far_too_long(self, request: Request) -> bool:
        """Return whether a request is too long to be worth tokenizing, which takes many times its size in memory."""
        return estimate_tokens(request) > _MAX_WINDOWS_TO_TOKENIZE * self.window

    def _prepare(self, request: Request) -> tuple[TokenizedPrompt, Sequence]:
        if self._is_far_too_long(request):
            raise self._overflow(f"about {estimate_tokens(request)}")
        prompt = self._prompt_builder.prompt(request)
        return prompt, self._sequence(request, prompt)

    def _sequence(self, request: Request, prompt: TokenizedPrompt) -> Sequence:
        sequence = self._plain_sequence(request, prompt.tokens)
        constraint = self._constraints.of(request, prompt)
        if constraint:
            sequence.grammar, sequence.fixed_text = constraint
        return sequence

    def _plain_sequence(self, request: Request, tokens: list[int]) -> Sequence:
        room = self.window - len(tokens)
        if room < 1:
            raise self._overflow(str(len(tokens)))
        max_tokens = min(request.max_tokens or room, room)
        return Sequence(tokens, self._sampler(request), max_tokens, self._prompt_builder.end_tokens, request.caller)

    def _overflow(self, length: str) -> ContextOverflowError:
        advice = "Shorten the messages or the tools"
        if self.window < self._checkpoint.context_window:
            advice += ", or raise kv_memory, which sets this limit"
        return ContextOverflowError(
            f"This model's maximum context length is {self.window} tokens, and the prompt has {length}. {advice}."
        )

    def _sampler(self, request: Request) -> TokenSampler:
        sampling = request.sampling
        size = self._checkpoint.vocabulary_size
        unknown_tokens = [token for token in sampling.logit_bias if not 0 <= token < size]
        if unknown_tokens:
            problem = f"logit_bias names token {unknown_tokens[0]}, and this model has {size}."
            raise InvalidRequestError(problem, "logit_bias")
        penalty = _or_default(sampling.repetition_penalty, self._defaults.get("repetition_penalty") or 1)
        if not 1 / _STRONGEST_PENALTY <= penalty <= _STRONGEST_PENALTY:
            bounds = f"between {1 / _STRONGEST_PENALTY} and {_STRONGEST_PENALTY}"
            raise InvalidRequestError(f"repetition_penalty must be {bounds}, and 1 is none.", "repetition_penalty")
        banned_first, banned = self._prompt_builder.banned(request)
        return TokenSampler(
            temperature=_or_default(sampling.temperature, self._defaults.get("temperature", 1)),
            top_p=_or_default(sampling.top_p, self._defaults.get("top_p", 1)),
            top_k=max(0, _or_default(sampling.top_k, self._defaults.get("top_k") or 0)),
            seed=_or_default(sampling.seed, secrets.randbits(63)),
            presence_penalty=sampling.presence_penalty or 0,
            frequency_penalty=sampling.frequency_penalty or 0,
            logit_bias=sampling.logit_bias | dict.fromkeys(banned, -math.inf),
            banned_first=tuple(banned_first),
            logprobs=request.logprobs,
            min_p=_or_default(sampling.min_p, self._defaults.get("min_p") or 0),
            repetition_penalty=penalty,
        )


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
