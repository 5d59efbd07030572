"""`serve --record`: appends each turn to a file of episodes, as what is new since the turn that it follows."""

import asyncio
import fcntl
import hashlib
import logging
import os
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agentspec.adapters.fitting.history import with_paired_results
from agentspec.adapters.fitting.tools import ToolTranslator
from agentspec.adapters.wire import chat
from agentspec.adapters.wire.protocol import TargetModel
from agentspec.core.bare import as_if_translated
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, dumps
from agentspec.core.messages import Message, ReplyPart
from agentspec.core.request import Request

log = logging.getLogger(__name__)

_TURNS_REMEMBERED = 20_000
_MAX_PENDING_WRITES = 1000


class EpisodeRecorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            beginning = os.pread(self._file, 64, 0).removeprefix(b"\xef\xbb\xbf").lstrip()
        except OSError as error:
            raise SetupError(f"Cannot record to {path}: {error.strerror}.") from None
        if beginning and not beginning.startswith(b'{"'):
            raise SetupError(f"{path} holds something other than JSON lines in UTF-8. Record to another file.")
        if os.fstat(self._file).st_mode & 0o044:
            log.warning("Other users can read %s, which is about to hold whole conversations.", path)
        self._turns: OrderedDict[bytes, str] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "agentspec-recorder")
        self._pending_writes: set[object] = set()
        self._failing = False

    def record(self, request: Request, reply: Sequence[ReplyPart]) -> None:
        if len(self._pending_writes) >= _MAX_PENDING_WRITES:
            self._warn("the disk is too slow")
            return
        writing = self._thread.submit(self._record, request, reply)
        self._pending_writes.add(writing)
        writing.add_done_callback(self._pending_writes.discard)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        os.close(self._file)

    def _record(self, request: Request, reply: Sequence[ReplyPart]) -> None:
        try:
            body = _in_chat_form(request)
            prompt = body["messages"]
            tools = body.get("tools", [])
            reply_message = Message("assistant", tuple(reply))
            reply_messages = _in_chat_form(replace(request, messages=(reply_message,)))["messages"][:1]
            if not (prompt and reply_messages):
                return
            prefix_hash = hashlib.sha256(dumps([request.caller, request.model, tools]))
            follows = None
            recorded_count = 0
            for count, message in enumerate(prompt, 1):
                prefix_hash.update(dumps(message))
                earlier = self._turns.get(prefix_hash.digest()) if count < len(prompt) else None
                if earlier:
                    follows = earlier
                    recorded_count = count
            line: Json = {"id": secrets.token_hex(8), "follows": follows}
            if not follows:
                line |= {"model": request.model, "tools": tools, "read_only": list(request.client_reads)}
            line |= {name: body[name] for name in chat.TURN_SETTINGS if name in body}
            self._append(dumps(line | {"messages": [*prompt[recorded_count:], *reply_messages]}) + b"\n")
        except Exception as error:
            self._warn(getattr(error, "strerror", None) or repr(error))
            return
        self._turns[prefix_hash.digest()] = line["id"]
        self._failing = False
        if len(self._turns) > _TURNS_REMEMBERED:
            self._turns.popitem(last=False)

    def _append(self, line: bytes) -> None:
        """Append the whole line or nothing, even while other processes write to the file."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        size = os.fstat(self._file).st_size
        try:
            if size and os.pread(self._file, 1, size - 1) != b"\n":
                line = b"\n" + line
            rest = memoryview(line)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file, size)
            raise
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _warn(self, cause: str) -> None:
        if not self._failing:
            log.warning("Turns are missing from %s: %s.", self._path, cause)
        self._failing = True


def _in_chat_form(request: Request) -> Json:
    """Return the request as a Chat Completions body, without reasoning or anything that only one provider takes."""
    bare = as_if_translated(request)
    bare = replace(bare, messages=tuple(with_paired_results(bare.messages)))
    return chat.CODEC.write_request(ToolTranslator(bare, translated=True).lowered(bare), TargetModel("any"))
