"""What each protocol's codec provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from agentspec.adapters.wire.servers import Server
from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish
from agentspec.core.jsontext import Json
from agentspec.core.reply import Reply
from agentspec.core.request import Request


class ReplyWriter(Protocol):
    """One reply to a client: whole, or as the bytes of a stream."""

    def whole(self, reply: Reply) -> Json: ...
    def event(self, event: Event) -> bytes: ...
    def keep_alive(self) -> bytes: ...
    def failure(self, error: ApiError) -> bytes: ...


def late_path(finish: Finish) -> Json:
    """For the event that ends a stream."""
    return {"agentspec": dict(finish.unsent)} if finish.unsent else {}


class ReplyReader(Protocol):
    """One reply from an upstream. Once it has given a Finish, it is not called again."""

    @property
    def closing_seconds(self) -> float | None:
        """Once the reply is complete, how long to wait for what may follow it, such as its usage. None until then."""
        ...

    def whole(self, body: Any) -> list[Event]: ...

    def feed(self, data: bytes) -> list[Event]:
        """Takes the data of one server-sent event."""
        ...

    def close(self) -> list[Event]:
        """The stream is over. Gives the Finish if the reply is known to be complete, and raises if not."""
        ...


@dataclass(frozen=True, slots=True)
class TargetModel:
    """The model that a request is written for."""

    model: str
    max_tokens: int | None = None
    server: Server = "unknown"

    def limit(self, asked: int | None) -> int | None:
        return min(filter(None, (asked, self.max_tokens)), default=None)


@dataclass(frozen=True, slots=True)
class Codec:
    name: str
    path: str
    """Under /v1."""
    read_request: Callable[[Any], Request]
    write_request: Callable[[Request, TargetModel], Json]
    reply_reader: Callable[[], ReplyReader]
    reply_writer: Callable[[Request], ReplyWriter]
    write_error: Callable[[ApiError], Json]
    lacks: frozenset[str]
    """The features of a Request that it has no way to say."""
    key_header: tuple[str, str]
    """The header that carries an API key, and the text before the key."""
    passed_headers: tuple[str, ...]
    """Prefixes of the request headers that go on to an upstream of this protocol."""
    default_headers: tuple[tuple[str, str], ...] = ()
