"""Describes what a model accepts. The defaults are those of a model of which nothing is known."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class ModelProfile:
    reasoning: Literal["none", "budget", "effort"] = "effort"
    efforts: tuple[str, ...] = ()
    """The reasoning efforts that it takes in OpenAI's protocols. Empty if they are not known."""
    reasons_by_default: bool = False
    tools_with_reasoning: bool = True
    """It takes function tools while it reasons, in Chat Completions."""
    thinking_budget: bool = True
    """It takes `budget_tokens` in Messages."""
    thinking_off: Literal["disabled", "between_tools"] | None = "disabled"
    """The type that turns thinking off in Messages, if any does."""
    top_efforts_need_thinking: bool = False
    """It refuses the efforts `xhigh` and `max` while thinking is off, in Messages."""
    thinking_switch: bool = False
    """It thinks unless told not to, which takes `thinking` in Chat Completions. It refuses forced calls meanwhile."""
    forced_calls: bool = True
    sampling: bool = True
    """It takes temperature and top_p."""
    late_system: bool = True
    """It takes a system message in the middle of a conversation."""
    user_after_tool: bool = True
    """It takes a user or system message right after a tool's result, in Chat Completions."""
    strict_tools: bool = True
    output_schemas: bool = True
    """It takes a JSON schema for its reply, in Chat Completions."""
    root_unions: bool = True
    """It takes `anyOf`, `oneOf` and `allOf` at the root of a tool's schema."""
    default_max_tokens: int = 16_000
    """The token limit to send where the protocol demands one and nobody gave one."""
    limit_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """The only name under which it obeys a token limit in Chat Completions, if it does not take both."""
    seed_field: str = "seed"
    """The name under which it takes a seed in Chat Completions."""
    refused_labels: tuple[str, ...] = ()
    """The bookkeeping fields that it refuses in Chat Completions. None of them changes a reply."""
    call_id: str = r"\S{1,40}"
    """The pattern of the call ids that it takes in Chat Completions. The other protocols have one rule each."""
    cache_breakpoints: bool = False
    """It takes OpenAI's `prompt_cache_breakpoint`."""
    cache_marks: bool = False
    """It caches a Chat Completions prompt only where that has Anthropic's `cache_control`."""
    signs_calls: Literal["thought_signature", "reasoning_content"] | None = None
    """The field without which it refuses a past turn of the assistant."""
    refused_in_history: tuple[str, ...] = ()
    """The fields of other providers that it refuses in a past message or call, in Chat Completions."""
