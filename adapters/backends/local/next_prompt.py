"""Works out how the prompt after a reply will begin."""

import secrets
from dataclasses import replace

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.core.messages import Message, Reasoning, ReplyPart, Text, ToolCall, ToolResult
from agentspec.core.request import Request


def next_prompt_start(
    prompt_builder: PromptBuilder, request: Request, reply: list[ReplyPart], results: list[str]
) -> list[int]:
    """Return the tokens of the next prompt, up to the first text that is not known yet.

    `results` are those of the reply's first calls. A reply without calls is followed by a user's message.
    """
    unknown = secrets.token_hex(16)
    if not _sends_reasoning_back(request):
        reply = [part for part in reply if not isinstance(part, Reasoning)]
    messages = [*request.messages, Message("assistant", tuple(reply))]
    calls = [part for part in reply if isinstance(part, ToolCall)]
    texts = results + [unknown] * (len(calls) - len(results))
    for call, text in zip(calls, texts, strict=True):
        messages.append(Message("tool", (ToolResult(call.id, (Text(text),)),)))
    if not calls:
        messages.append(Message("user", (Text(unknown),)))
    whole = prompt_builder.render(replace(request, messages=tuple(messages)))
    known = whole.partition(unknown)[0]
    # A space at the end would be part of the next word's token.
    return prompt_builder.vocabulary.encode(known.rstrip(" "))


def _sends_reasoning_back(request: Request) -> bool:
    """Return whether the client will put the reply's reasoning in its next request."""
    earlier = [part for message in request.messages if message.role == "assistant" for part in message.parts]
    if earlier:
        return any(isinstance(part, Reasoning) for part in earlier)
    # The other protocols ask for it back. In Chat Completions it is an extra field, which most clients drop.
    return not request.came_in("chat")
