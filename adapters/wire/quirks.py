"""Lists what particular models refuse. The first row whose pattern is found in a model's name applies."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal


@dataclass(frozen=True, slots=True)
class ModelQuirks:
    pattern: str
    reasoning: Literal["none", "budget", "effort"] = "effort"
    sampling: bool = True
    """It takes temperature and top_p."""
    late_system: bool = True
    """It takes a system message in the middle of a conversation."""
    strict_tools: bool = True
    default_max_tokens: int = 16_000
    """The token limit to send where the protocol demands one and nobody gave one."""
    limit_field: str = "max_tokens"
    call_id: str = r"\S{1,40}"
    """The pattern of the call ids that it takes in Chat Completions. The other protocols have one rule each."""
    cache_breakpoints: bool = False
    """It takes OpenAI's `prompt_cache_breakpoint`."""
    signs_calls: Literal["thought_signature", "reasoning_content"] | None = None
    """The field without which it refuses a past tool call."""


_TABLE = (
    ModelQuirks(r"claude-3-(?!7)", reasoning="none", late_system=False, strict_tools=False, default_max_tokens=4096),
    ModelQuirks(r"claude-3-7|claude-\w+-4(-[01]\b|-20|$|@)", "budget", late_system=False, strict_tools=False),
    ModelQuirks(r"claude-\w+-4-5", "budget", late_system=False, default_max_tokens=64_000),
    ModelQuirks(r"claude-\w+-4-6", late_system=False, default_max_tokens=64_000),
    ModelQuirks(
        r"claude-opus-4-7|claude-sonnet-5(?!-\d\b)", sampling=False, late_system=False, default_max_tokens=64_000
    ),
    ModelQuirks(r"claude-", sampling=False, default_max_tokens=64_000),
    ModelQuirks(r"(^|[:/])(chat)?gpt-[34]", reasoning="none"),
    ModelQuirks(
        r"(^|[:/])gpt-(5\.[6-9]|[6-9])", sampling=False, limit_field="max_completion_tokens", cache_breakpoints=True
    ),
    ModelQuirks(r"(^|[:/])(o\d|gpt-\d)", sampling=False, limit_field="max_completion_tokens"),
    ModelQuirks(r"(mi[sx]|mini|code|dev|magi|pix)s?tral", reasoning="none", call_id=r"[a-zA-Z0-9]{9}"),
    ModelQuirks(r"gemini-[3-9]", signs_calls="thought_signature"),
    ModelQuirks(r"deepseek-(reasoner|v[4-9])|kimi-k(2[.-](thinking|[5-9])|[3-9])", signs_calls="reasoning_content"),
    ModelQuirks(r""),
)


@lru_cache(maxsize=256)
def quirks_of(model: str) -> ModelQuirks:
    return next(row for row in _TABLE if re.search(row.pattern, model, re.IGNORECASE))
