"""Each takes any bytes, and may raise only if the parser is wrong. `seeds` are where the fuzzer starts."""

import json
import re
import shlex
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import numpy as np

from agentspec.adapters.backends.local.formats import FORMATS
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.backends.remote.reading import parsed
from agentspec.adapters.fitting.backend import TranslatingBackend
from agentspec.adapters.fitting.destination import UpstreamModelProfile
from agentspec.adapters.wire import chat, messages, responses, sse
from agentspec.adapters.wire.protocol import TargetModel
from agentspec.core.effects.shell import only_reads
from agentspec.core.effects.words import commands_in
from agentspec.core.errors import ApiError
from agentspec.core.estimate import estimate_tokens
from agentspec.core.events import Finish, Usage, text_of
from agentspec.core.jsontext import dumps, loads
from agentspec.core.reply import fold
from agentspec.core.request import Request
from agentspec.engine.spill.blocks import verified_data, with_checksum

CODECS = (chat.CODEC, responses.CODEC, messages.CODEC)
BLOCK = with_checksum("key", np.arange(64, dtype=np.uint8))


class Writing:
    """In place of an upstream."""

    def __init__(self, codec):
        self.codec = codec

    async def count_tokens(self, request):
        return len(dumps(self.codec.write_request(request, TargetModel("m"))))


class NoStore:
    async def get(self, caller, kind, keys):
        return [None] * len(keys)


def request(data):
    """A client's body is refused, or can be written for every upstream."""
    try:
        body = loads(data)
    except ValueError:
        return
    for client, upstream in product(CODECS, CODECS):
        with suppress(ApiError, StopIteration):
            read = client.read_request(body)
            client.reply_writer(read)
            estimate_tokens(read)
            to = UpstreamModelProfile("m", upstream.name, upstream.lacks)
            TranslatingBackend(Writing(upstream), to, NoStore()).count_tokens(read).send(None)


def reply(data):
    """An upstream's bytes, with an event on each line, are refused or can be written for every client."""
    for upstream in CODECS:
        reader, framer, events = upstream.reply_reader(), sse.SseParser(), []
        try:
            if b"\n" not in data:
                events = parsed(lambda data, reader=reader: reader.whole(loads(data)), data)
            for line in framer.feed(b"data: " + data.replace(b"\n", b"\n\ndata: ") + b"\n\n") * (not events):
                events += parsed(reader.feed, line)
                if events and isinstance(events[-1], Finish):
                    break
            if not (events and isinstance(events[-1], Finish)):
                events += reader.close()
        except ApiError as error:
            for client in CODECS:
                dumps(client.write_error(error))
                client.reply_writer(Request("m", ())).failure(error)
            continue
        usage = events[-1].usage
        assert all(type(count) is int for count in (usage.input_tokens, usage.output_tokens, usage.cached_tokens))
        for client in CODECS:
            with suppress(ApiError):
                b"".join(map(client.reply_writer(Request("m", ())).event, events))
            with suppress(ApiError):
                dumps(client.reply_writer(Request("m", ())).whole(fold(events)))


def framing(data):
    whole, bytewise = sse.SseParser(), sse.SseParser()
    one_by_one = [event for byte in data for event in bytewise.feed(bytes([byte]))]
    assert whole.feed(data) + whole.close() == one_by_one + bytewise.close()


def tool_text(data):
    """It reads the same whole and a letter at a time."""
    text = data.decode(errors="ignore")
    for form in FORMATS:
        results = []
        for pieces in ([text], text):
            parser = ReplyParser(form, dict.fromkeys(("ls", "cat")))
            events = [event for piece in pieces for event in parser.feed(piece)] + parser.close()
            parts = fold([*events, Finish("stop", Usage())]).parts
            results.append([parser.cut_off, *((type(part), getattr(part, "name", 0), text_of(part)) for part in parts)])
        assert results[0] == results[1]


def shell(data):
    """What is taken for a read has the words that another lexer finds, and nothing that a shell would expand or run."""
    line = data.decode(errors="ignore")
    if not only_reads(line, "/work"):
        return
    unquoted = re.sub(
        r"""\\.|'[^']*'|"((?:\\.|[^"\\])*)\"""",
        lambda found: "".join(re.findall(r"(?<!\\)(?:`|\$[\w({])", found[1] or "")),
        line,
        flags=re.S,
    )
    assert not re.search(r"`|\$[\w({]|[<()]|>(?!&[12]| */dev/null)", unquoted)
    if not re.search(r"[;&|>\n\\]", line):
        assert [word.text for command in commands_in(line) for word in command.words] == shlex.split(line)


def kv_block(data):
    found = verified_data("key", data, 64)
    assert (found is not None) == (data == BLOCK)
    assert verified_data("another", data, 64) is None


TARGETS = {target.__name__: target for target in (request, reply, framing, tool_text, shell, kv_block)}


def seeds(name):
    from tests.local.test_parser import CASES
    from tests.support.agents import AGENTS, SCHEMA
    from tests.support.providers import PROTOCOLS, Say
    from tests.support.upstream import sse as frame

    say = Say("So.", (("a", "ls", '{"p": "a"}'),), "Hm.", piece=6)
    if name == "request":
        for protocol in PROTOCOLS:
            agent = AGENTS[protocol](SimpleNamespace(openai=str, anthropic=str), tools=["ls"])
            whole = say.whole(protocol)
            said = whole.get("output") or [
                whole["choices"][0]["message"]
                if protocol == "chat"
                else {"role": "assistant", "content": whole["content"]}
            ]
            agent.history, agent.call_ids = agent.history + said, ["a"]
            agent.answer(image=True)
            yield json.dumps(agent.body("m", thinking=True, schema=SCHEMA, force="ls")).encode()
            yield json.dumps(agent.body("m") | {"stream": True}).encode()
    for protocol in PROTOCOLS if name in ("reply", "framing") else ():
        events = [event for event in say.events(protocol) if isinstance(event, dict)]
        if name == "framing":
            yield b"".join(map(frame, events[:3])) + b": comment\r\nevent: error\r\ndata: x\r\r"
        else:
            yield from (json.dumps(say.whole(protocol)).encode(), "\n".join(map(json.dumps, events)).encode())
            yield b'{"type": "error", "error": {"type": "api_error", "message": "No.", "code": 500}}'
    if name == "tool_text":
        yield from (text.encode() for _, text, *_ in CASES)
    if name == "shell":
        yield from (b"cat a.txt | grep -n 'x y' 2>/dev/null", b'git log -3 --format="%h" && ls -la src/*.py')
        yield from (b"sed -n 1,5p a; find . -name '*.py' -type f", b'rg "a\\"b" /work/src\nhead -n 5 b')
    if name == "kv_block":
        yield BLOCK
