"""An ordinary tool loop on the OpenAI SDK. It knows nothing of agentspec, and is the same in every row."""

import inspect
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from openai import OpenAI

from tests.tasks.task import Task, Tools

MAX_TURNS = 5
MAX_TOKENS = 200
"""For a reply, besides its reasoning."""


@dataclass
class Turn:
    """One reply of the model, and the results of its calls."""

    text: str
    reasoning: str
    calls: list[dict[str, str]]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    accepted_draft_tokens: int
    rejected_draft_tokens: int
    model_seconds: float
    tool_seconds: float = 0
    results: list[str] = field(default_factory=list)


@dataclass
class Episode:
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    """The last reply, or the arguments of the final tool. None if the agent ran out of turns or tokens."""


def run_agent(client: OpenAI, task: Task, tools: Tools, thinking_tokens: int = 0) -> Episode:
    """Asks the model and runs its calls until it answers. `thinking_tokens` is the budget for each turn."""
    messages: list[Any] = [{"role": "system", "content": task.system}, {"role": "user", "content": task.question}]
    episode = Episode()
    for _ in range(MAX_TURNS):
        started = time.perf_counter()
        reply = client.chat.completions.create(
            model="agent",
            messages=messages,
            tools=[_definition(name, function) for name, function in tools.items()],
            temperature=0,
            max_tokens=MAX_TOKENS + thinking_tokens,
            reasoning_effort="high" if thinking_tokens else "none",
            extra_body={"thinking_token_budget": thinking_tokens} if thinking_tokens else None,
        )
        turn = _turn_of(reply, time.perf_counter() - started)
        episode.turns.append(turn)
        choice = reply.choices[0]
        if choice.finish_reason == "length":
            break
        messages.append(choice.message)
        if not turn.calls and task.final_tool:
            messages.append({"role": "user", "content": f"Now call {task.final_tool}."})
            continue
        if not turn.calls:
            episode.answer = turn.text
            break

        started = time.perf_counter()
        for call in choice.message.tool_calls:
            result = _result_of(tools, call.function.name, call.function.arguments)
            turn.results.append(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        turn.tool_seconds = time.perf_counter() - started
        if turn.calls[-1]["name"] == task.final_tool:
            episode.answer = turn.calls[-1]["arguments"]
            break
    return episode


def _definition(name: str, function: Callable[..., str]) -> Any:
    names = list(inspect.signature(function).parameters)
    schema = {"type": "object", "properties": {one: {"type": "string"} for one in names}, "required": names}
    return {"type": "function", "function": {"name": name, "description": function.__doc__, "parameters": schema}}


def _turn_of(reply: Any, seconds: float) -> Turn:
    message = reply.choices[0].message
    calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in message.tool_calls or ()]
    usage = reply.usage.model_dump(exclude_none=True)
    output_details = usage.get("completion_tokens_details", {})
    return Turn(
        text=message.content or "",
        reasoning=getattr(message, "reasoning_content", None) or "",
        calls=calls,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
        output_tokens=usage["completion_tokens"],
        accepted_draft_tokens=output_details.get("accepted_prediction_tokens", 0),
        rejected_draft_tokens=output_details.get("rejected_prediction_tokens", 0),
        model_seconds=seconds,
    )


def _result_of(tools: Tools, name: str, arguments: str) -> str:
    """Runs a call. A mistake goes back to the model, in words that are the same in every run."""
    if name not in tools:
        return f"Error: there is no tool named {name}."
    try:
        return tools[name](**json.loads(arguments))
    except OSError as error:
        return f"Error: {error.strerror}."
    except (ValueError, TypeError) as error:
        return f"Error: {error}"
