"""The codec for OpenAI's Responses."""

from agentspec.adapters.wire import extensions, openai
from agentspec.adapters.wire.protocol import Codec
from agentspec.adapters.wire.responses.items import PROTOCOL
from agentspec.adapters.wire.responses.reader import ResponsesReplyReader
from agentspec.adapters.wire.responses.request import read_request, write_request
from agentspec.adapters.wire.responses.writer import ResponsesReplyWriter

CODEC = Codec(
    PROTOCOL,
    "/responses",
    read_request,
    write_request,
    ResponsesReplyReader,
    ResponsesReplyWriter,
    lambda error: openai.write_error(error, PROTOCOL),
    lacks=frozenset({"stop", "logit_bias", "presence_penalty", "frequency_penalty"}) | extensions.FIELDS,
    key_header=openai.KEY_HEADER,
    passed_headers=(*openai.PASSED_HEADERS, "x-openai-", "x-codex-"),
)
