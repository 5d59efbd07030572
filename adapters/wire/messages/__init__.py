"""The codec for Anthropic's Messages."""

from agentspec.adapters.wire import extensions
from agentspec.adapters.wire.messages.blocks import PROTOCOL
from agentspec.adapters.wire.messages.reader import MessagesReplyReader
from agentspec.adapters.wire.messages.request import read_request, write_request
from agentspec.adapters.wire.messages.writer import MessagesReplyWriter, write_error
from agentspec.adapters.wire.protocol import Codec

CODEC = Codec(
    PROTOCOL,
    "/messages",
    read_request,
    write_request,
    MessagesReplyReader,
    MessagesReplyWriter,
    write_error,
    lacks=frozenset({"logprobs", "logit_bias", "presence_penalty", "frequency_penalty", "json_object"})
    | extensions.FIELDS,
    key_header=("x-api-key", ""),
    passed_headers=("anthropic-",),
    # Not 2026-10-21, which has no temperature. A client's own version replaces this.
    default_headers=(("anthropic-version", "2023-06-01"),),
)
