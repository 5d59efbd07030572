"""Measures what Python costs the engine: a step's time outside the forward pass, and its waits for the interpreter."""

import asyncio
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection, HTTPResponse
from itertools import count, pairwise
from statistics import median, quantiles
from threading import Event

import numpy as np

from agentspec.adapters.backends.local.constraints import GrammarCompiler
from agentspec.adapters.backends.local.earlier_replies import KEPT_TOKENS
from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.harness import EngineHarness
from agentspec.bench.engine.rows import BenchResultRow, as_long, duration
from agentspec.bench.processes import started
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, dumps
from agentspec.core.messages import Message, Text, ToolCall
from agentspec.core.request import Request, Tool
from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.controller import DraftController, lookups
from agentspec.engine.engine import Engine, StepFailure, StepOutput
from agentspec.engine.machine import usable_cores
from agentspec.engine.picking import SamplingRequest, SamplingResult, sample_on_host
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.thread import EngineThread

_FULL_DRAFT = 31
_CONTEXT = 4000
_REPLY_TOKENS = 1000
_LOAD_CLIENTS = 4
_LOAD_MESSAGES = 201
_STREAM_GAPS = 240
_WRITE_FILE = Tool("write_file", "Write a file.", {"type": "object", "properties": {"text": {"type": "string"}}})


class _SteeredPicker:
    """Runs and times real passes, and raises the logits of a script, so that the real sampler picks it."""

    def __init__(self, runner: ModelRunner, script: list[int]) -> None:
        self._runner = runner
        self._script = script
        self.passes: list[tuple[float, float]] = []
        """When each pass began and ended."""

    def __call__(self, chunks: list[SequenceChunk], requests: list[SamplingRequest]) -> list[SamplingResult]:
        began = time.perf_counter()
        (request,) = requests
        (logits,) = self._runner.forward(chunks)
        for row, token in zip(logits, self._script[len(request.written) :], strict=False):
            row[token] = 1e4
        self.passes.append((began, time.perf_counter()))
        return [sample_on_host(request, logits)]


def measure_host(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    yield from _step_rows(context, loader)
    yield from _stream_rows(context)


def _step_rows(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    """Time the engine's thread between passes, while the reply copies a passage of the prompt."""
    window = context.plan.window
    prompt_builder = context.prompt_builder
    harness = EngineHarness(loader.runner(context.plan), window)
    length = min(_CONTEXT, window // 2)
    tokens = context.sample_tokens(length + KEPT_TOKENS)
    passage = context.decode(tokens[: min(context.scaled(_REPLY_TOKENS), length // 4)])
    plain = Request("m", (Message("user", (Text("Write it out again."),)),))
    call = ToolCall("call", _WRITE_FILE.name, dumps({"text": passage}).decode())
    cases = {
        "no grammar": (plain, Message("assistant", (Text(passage),))),
        "a tool grammar": (replace(plain, tools=(_WRITE_FILE,)), Message("assistant", (call,))),
    }
    grammars = GrammarCompiler(prompt_builder, context.plan.checkpoint.vocabulary_size)
    for name, (request, reply) in cases.items():
        _, script = prompt_builder.with_reply(request, reply)
        prompt = [*script, *tokens[len(script) : length]]
        sequence = Sequence(prompt, TokenSampler(), len(script), prompt_builder.end_tokens)
        sequence.earlier_replies = np.array(tokens[length:], np.int32)
        constraint = grammars.of(request, prompt_builder.prompt(request))
        if constraint:
            sequence.grammar, sequence.fixed_text = constraint
        picker = _SteeredPicker(harness.runner, script)
        drafter = DraftController(_free_rows(), lookups(), min_row_cost=0)
        harness.engine = Engine(harness.runner, drafter, picker=picker)
        harness.fake_prefill(prompt[:-1])
        steps = asyncio.run(_decode_on_thread(harness.engine, sequence))
        # The time between two passes verifies the first one's draft, and makes the second one's.
        between = []
        passes = []
        for (step, (began, ended)), (later, (resumed, _)) in pairwise(zip(steps, picker.passes, strict=True)):
            if step.accepted == later.drafted == _FULL_DRAFT:
                between.append(resumed - ended)
                passes.append(ended - began)
        if between:
            measure = f"Host time for a {_FULL_DRAFT}-token draft after {length:,} tokens, {name}"
            host = f"{median(between) * 1000:.2f} ms, {len(between)} steps"
            ratio = f"{median(between) / median(passes):.4f} as long"
            yield BenchResultRow(measure, host, "its forward pass", duration(median(passes)), ratio)


def _free_rows() -> ForwardPassCostModel:
    """Return a cost model in which rows are free, as they nearly are on a GPU, so that drafts are of full length."""
    cost_model = ForwardPassCostModel()
    for rows in (1, 2, 3, 4, 6, 8, 16, 32, 64):
        for context in (0, 1000, _CONTEXT):
            cost_model.record([ForwardPassShape(rows, context, rows)], 0.01)
    return cost_model


async def _decode_on_thread(engine: Engine, sequence: Sequence) -> list[StepOutput]:
    """Run a sequence as the server does, with a listener that hands each step to an event loop."""
    loop = asyncio.get_running_loop()
    results: asyncio.Queue[StepOutput | StepFailure] = asyncio.Queue()
    steps: list[StepOutput] = []
    thread = EngineThread(engine)
    thread.add(sequence, lambda result: loop.call_soon_threadsafe(results.put_nowait, result))
    try:
        while not (steps and steps[-1].ending):
            result = await results.get()
            if isinstance(result, StepFailure):
                raise result.error
            steps.append(result)
    finally:
        thread.stop()
    return steps


def _stream_rows(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    """Time the gaps in local streams, in turn on a quiet server and on one that is busy with remote requests."""
    command = [sys.executable, "-m", "agentspec.bench.upstream", "{port}"]
    # One core is left for the load, so that the engine waits for the interpreter and not for a core.
    threads = f"threads = {max(1, usable_cores() - 1)}"
    quiet: list[float] = []
    loaded: list[float] = []
    seeds = count()
    with started("upstream", command, context.new_folder()) as upstream:
        remote = f'[models.remote]\nkind = "openai"\nbase_url = "{upstream.url}"'
        with context.server(top=remote, entry=threads) as server:
            _stream_gaps(server.port, next(seeds))
            while min(len(quiet), len(loaded)) < context.scaled(_STREAM_GAPS):
                quiet += _stream_gaps(server.port, next(seeds))
                with _under_load(server.port):
                    loaded += _stream_gaps(server.port, next(seeds))
    for name, percentile in (("Median", 50), ("95th percentile", 95)):
        busy, calm = (quantiles(gaps, n=100, method="inclusive")[percentile - 1] for gaps in (loaded, quiet))
        yield as_long(f"{name} gap in a stream, under HTTP load", busy, "no load", calm)


def _stream_gaps(port: int, seed: int) -> list[float]:
    """Stream fresh prose from the local model, and return the seconds between its events."""
    messages = [{"role": "user", "content": "Write a long story."}]
    body = {"model": "m", "messages": messages, "stream": True, "temperature": 1, "seed": seed, "max_tokens": 40}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        response = _post(connection, "/v1/chat/completions", dumps(body))
        arrivals = [time.perf_counter() for line in response if b'"content"' in line]
    # The first event opens the message, and the prompt is read after it.
    return [later - earlier for earlier, later in pairwise(arrivals[1:])]


@contextmanager
def _under_load(port: int) -> Iterator[None]:
    """Keep the server busy with requests of 200 KB, which it translates for the remote model."""
    content = "The quick brown fox jumps over the lazy dog. " * 22
    roles = ("user", "assistant")
    messages: list[Json] = [{"role": roles[index % 2], "content": content} for index in range(_LOAD_MESSAGES)]
    body = dumps({"model": "remote", "messages": messages, "max_tokens": 100})
    done = Event()

    def send_until_done() -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            while not done.is_set():
                _post(connection, "/v1/messages", body).read()

    with ThreadPoolExecutor(_LOAD_CLIENTS) as pool:
        clients = [pool.submit(send_until_done) for _ in range(_LOAD_CLIENTS)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def _post(connection: HTTPConnection, path: str, body: bytes) -> HTTPResponse:
    connection.request("POST", path, body, {"content-type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SetupError(f"{path} answered {response.status}: {response.read(300).decode(errors='replace')}")
    return response
