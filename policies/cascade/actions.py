"""Recognises an agent that writes its actions as text, and so sends no tools.

A false alarm costs one review, and a miss lets an action out unreviewed. So these tests are broad.
"""

import re

from agentspec.core.jsontext import dumps
from agentspec.core.messages import Text, ToolCall, ToolResult
from agentspec.core.request import Request

_ACTING_WORD = re.compile(
    r"(?<![a-z])(tool|action|command|function|observation|execut(e|ed|ion)|shell|bash|terminal)s?(?![a-z])",
    re.IGNORECASE,
)
_NOT_PROSE = re.compile(
    r"""```|~~~                       # a code block
      | <[\w|/]                       # a tag
      | \{\s*["'\w]                   # an object
      | \w[(\[](?!s\))                # f(x) and Search[x], but not "file(s)"
      | [^\W_]_[^\W_]                 # a_name
      | ^[ \t]*[$>!@/]                # a prompt, or a slash command
      | ^[ \t*#]*[A-Za-z]+(\ \w+)?\**:  # "Action:", "Action Input:", "Final Answer:"
      | \A\W*[A-Z]{4,}\b              # DELETE 7
    """,
    re.MULTILINE | re.VERBOSE,
)


def may_want_action(request: Request) -> bool:
    """Whether a request looks like an agent's: it stops the model, has calls in it, or speaks of tools."""
    if request.stop:
        return True
    if request.output and _ACTING_WORD.search(dumps(request.output.schema).decode()):
        return True
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, ToolCall | ToolResult):
                return True
            if isinstance(part, Text) and message.role != "assistant" and _ACTING_WORD.search(part.text):
                return True
    return False


def may_be_action(text: str, request: Request) -> bool:
    """Whether a reply is anything but plain prose. Where JSON was asked for, whether that speaks of tools."""
    if request.output:
        return bool(_ACTING_WORD.search(text))
    return bool(_NOT_PROSE.search(text))
