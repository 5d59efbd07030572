"""The codec for OpenAI's plain Completions, which continue a text without a chat template.

They are never translated to another protocol.
"""

from agentspec.adapters.wire import chat, openai
from agentspec.adapters.wire.completions.reader import CompletionsReplyReader
from agentspec.adapters.wire.completions.request import PROTOCOL, read_request, write_request
from agentspec.adapters.wire.completions.writer import CompletionsReplyWriter
from agentspec.adapters.wire.protocol import Codec

CODEC = Codec(
    PROTOCOL,
    "/completions",
    read_request,
    write_request,
    CompletionsReplyReader,
    CompletionsReplyWriter,
    lambda error: openai.write_error(error, PROTOCOL),
    lacks=frozenset(),
    key_header=chat.CODEC.key_header,
    passed_headers=chat.CODEC.passed_headers,
)
