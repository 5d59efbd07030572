"""The codec for OpenAI's Chat Completions."""

from agentspec.adapters.wire import openai
from agentspec.adapters.wire.chat.reader import ChatReplyReader
from agentspec.adapters.wire.chat.request import PROTOCOL, read_request, write_request
from agentspec.adapters.wire.chat.writer import ChatReplyWriter
from agentspec.adapters.wire.protocol import Codec

CODEC = Codec(
    PROTOCOL,
    "/chat/completions",
    read_request,
    write_request,
    ChatReplyReader,
    ChatReplyWriter,
    lambda error: openai.write_error(error, PROTOCOL),
    lacks=frozenset({"document_url"}),
    key_header=openai.KEY_HEADER,
    passed_headers=openai.PASSED_HEADERS,
)
TURN_SETTINGS = ("tool_choice", "parallel_tool_calls", "response_format")
"""The request fields that decide what a reply may be, and so are kept with a recorded turn."""
