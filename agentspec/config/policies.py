"""The settings of the entries that are made of other entries."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from agentspec.config.models import Settings
from agentspec.core.effects.rules import ReadOnlyRule

# Asks that usually take more than recall.
_VERIFY_WORDS = (
    *("analy*", "architect*", "bug*", "calculat*", "compar*", "debug*", "deriv*", "design*", "evaluat*", "explain*"),
    *("fix*", "implement*", "optimi*", "plan*", "proof*", "prove*", "refactor*", "review*", "secur*", "solv*"),
    *("step by step", "trade-off*", "why", "writ*"),
)

Word = Annotated[str, Field(min_length=1)]
Allowed = str | int | bool


def _as_rule(entry: Any) -> Any:
    if not isinstance(entry, str | dict):
        raise ValueError('it must hold names and rules, such as "get_*" or { tool = "run", shell = "command" }')
    if isinstance(entry, str) and "," in entry:
        raise ValueError("no tool's name has a comma: give each name by itself")
    return {"tool": entry} if isinstance(entry, str) else entry


def _as_choices(given: Any) -> Any:
    choices = given if isinstance(given, list) else [given]
    if not all(isinstance(choice, Allowed) for choice in choices):
        raise ValueError("it must be a text, a whole number, true or false, or a list of those")
    return choices


class ReadRuleSettings(Settings):
    tool: Word
    where: dict[str, Annotated[list[Allowed], BeforeValidator(_as_choices)]] = Field(default_factory=dict)
    paths: list[str] = Field(default_factory=list)
    shell: Word | None = None
    others: list[str] | None = None

    @property
    def rule(self) -> ReadOnlyRule:
        return ReadOnlyRule(self.tool, self.where, self.paths, self.shell, self.others)


ReadRules = list[Annotated[ReadRuleSettings, BeforeValidator(_as_rule)]]


class PolicySettings(Settings):
    """An entry that is made of other entries."""

    @property
    @abstractmethod
    def members(self) -> dict[str, str]:
        """By the settings that name them. The first has the last word."""

    @property
    def principal(self) -> str:
        return next(iter(self.members.values()))


class ForkSettings(PolicySettings):
    kind: Literal["fork"] = "fork"
    model: str
    """The entry to [fork](prefetch.md#the-fork): a local one, or an `"openai"` one on vLLM, SGLang or llama.cpp."""
    min_confidence: float = Field(default=0.9, ge=0, le=1)
    """What every token of a guessed name must reach."""
    max_probes: int = Field(default=5, ge=0)
    """For one reply."""
    probe_every: int = Field(default=50, ge=1)
    """Tokens between probes, at least."""
    probe_tokens: int = Field(default=160, ge=1)
    """The longest probe."""
    governor: bool = True
    """Stop the probes that lose."""

    @property
    def members(self) -> dict[str, str]:
        return {"model": self.model}


class DraftingSettings(PolicySettings):
    weak: str
    """The entry that drafts."""
    strong: str
    """The entry that has the last word."""
    judge: Literal["verdict", "score"] | None = None
    """By default `"score"` for a local strong model, and otherwise `"verdict"`. See [judges](review.md#judges)."""
    min_odds: float = Field(default=0.3, gt=0, le=1)
    """What `"score"` asks of a draft's worst token."""
    mode: Literal["live", "shadow"] = "live"
    """With `"shadow"` no draft is used."""
    sample: float | None = Field(default=None, ge=0, le=1)
    """The share of turns that is checked after the reply: by default 0.2 in shadow mode, and otherwise 0.05."""
    daily_budget: float = Field(default=2, ge=0)
    """US dollars a day for those checks, for this entry across all proxies on the store."""
    governor: bool = True
    """Stop drafting where it loses."""
    optimize: Literal["latency", "cost"] = "latency"
    """Or `"cost"`, which needs both prices."""
    draft_timeout: float = Field(default=20, gt=0)
    """Seconds for a whole draft."""
    draft_tokens: int = Field(default=4096, ge=1)
    """The longest draft."""
    draft_effort: str | None = None
    """The weak model's reasoning effort. The client's is for the strong model."""

    @property
    def sampled_share(self) -> float:
        return (0.2 if self.mode == "shadow" else 0.05) if self.sample is None else self.sample

    @property
    def members(self) -> dict[str, str]:
        return {"strong": self.strong, "weak": self.weak}


class CascadeSettings(DraftingSettings):
    kind: Literal["cascade"] = "cascade"
    tool_turns: str | None = None
    """The entry for turns with tools, by default `strong`. It has a `mode` of its own."""
    skip: bool = False
    """Let the weak model answer simple asks alone."""
    skip_chars: int = Field(default=1500, ge=0)
    """The longest such ask."""
    verify_words: list[Word] = Field(default_factory=lambda: list(_VERIFY_WORDS))
    """Words that keep an ask from being skipped, in any case. A last `*` is any ending."""
    strong_chars: int | None = Field(default=None, ge=0)
    """A length above which it goes there too."""
    strong_words: list[Word] = Field(default_factory=list)
    """Words that send it straight to the strong model."""
    boilerplate: list[Word] = Field(default_factory=list)
    """Names of further tags whose content is not part of the ask."""

    @property
    def members(self) -> dict[str, str]:
        return super().members | ({"tool_turns": self.tool_turns} if self.tool_turns else {})


class ReviewSettings(DraftingSettings):
    kind: Literal["review"] = "review"
    read_only: ReadRules = Field(default_factory=list)
    """Names, globs and [rules](review.md#which-calls-are-reads)."""
    presets: list[Literal["claude-code", "codex"]] = Field(default_factory=list)
    """`"claude-code"`, `"codex"`."""
    workspace: str | None = None
    """The whole path under which files may be read, as the agent's machine has it. By default, what a preset's agent
    states."""
    max_steps: int = Field(default=6, ge=0)
    """Unreviewed turns in a row."""
