"""Recognises an agent that writes its actions as text, and so sends no tools.

A false alarm costs one review, and a miss lets an action out unreviewed. So these tests are broad.
"""

import re

from agentspec.core.jsontext import dumps
from agentspec.core.messages import Text, ToolCall, ToolResult
from agentspec.core.request import Request

_ACTING_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?=[A-Z]))"  # also in nextAction
    r"(?i:tool|action|command|function|observation|execut(?:e|ed|ion)|shell|bash|terminal|sql)(?i:s)?(?![a-z])"
)
_CALL_KEY = re.compile(r'"(arguments|args|parameters|params)"', re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"""`|~~~                              # code
      | <[\w|/]                            # a tag
      | \{\s*["'\w] | \[\s*["'\d]          # an object or an array
      | \w[(\[](?!s\))                     # f(x) and Search[x], but not "file(s)"
      | [^\W_]_[^\W_] | [a-z]{2}[A-Z][a-z]  # a_name, aName
      | ^[ \t]*[$>!@/]                     # a prompt, or a slash command
      | ^[ \t*#]*[^\W\d]+(\ \w+)?\**[:\uff1a]  # a label such as "Final Answer:", in any script
      | \A\W*[A-Z]{4,}\b                   # DELETE 7
      | \A\s*[a-z]+\ \S                    # rm -rf build
    """,
    re.MULTILINE | re.VERBOSE,
)


def may_want_action(request: Request) -> bool:
    """Say whether a request looks like an agent's: it stops the model, has calls in it, or speaks of tools."""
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
    """Say whether a reply may be an action. Only plain prose is not, and JSON that a schema of plain data asked for."""
    if _ACTING_WORD.search(text):
        return True
    if request.output:
        return request.output.schema is None or bool(_CALL_KEY.search(text))
    return bool(_NOT_PROSE.search(text))
