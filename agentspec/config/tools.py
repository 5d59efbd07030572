"""The settings for starting tools early, and for the MCP servers that the proxy fronts."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from agentspec.config.models import Settings, variable_name, web_address
from agentspec.config.policies import ReadRules

Source = Literal["fork", "stream", "patterns", "weak"]
ClientFeature = Literal["elicitation", "sampling", "roots"]
Variable = Annotated[str, AfterValidator(variable_name)]

_SOURCES: tuple[Source, ...] = ("fork", "stream", "patterns", "weak")
_CLIENT_FEATURES: tuple[ClientFeature, ...] = ("elicitation", "sampling")


class PrefetchSettings(Settings):
    sources: list[Source] = Field(default_factory=lambda: list(_SOURCES))
    """Any of `"patterns"`, `"stream"`, `"fork"` and `"weak"`."""
    weak: str | None = None
    """The entry that guesses."""
    fresh_seconds: float = Field(default=30, gt=0, le=86_400)
    """How long after its start a guess may be used."""
    max_in_flight: int = Field(default=4, ge=0, le=256)
    """Guesses running at once, for each run or MCP caller."""
    governor: bool = True
    """Drop a source where it loses."""
    independent_runs: bool = False
    """Runs or callers share no state, so one's write does not void another's guesses."""


class McpServerSettings(Settings):
    command: str | None = Field(default=None, min_length=1)
    """A program that speaks MCP on its standard streams."""
    args: list[str] = Field(default_factory=list)
    """Its arguments."""
    env: dict[str, str] = Field(default_factory=dict)
    """Its variables, beside `PATH`, `HOME` and a few like them."""
    pass_env: list[Variable] = Field(default_factory=list)
    """Names of the proxy's own variables to give it, such as keys."""
    cwd: str | None = None
    """Where it runs, and the workspace for rules on paths. By default, the file's folder."""
    url: Annotated[str, AfterValidator(web_address)] | None = None
    """A streamable HTTP server."""
    api_key_env: Variable | None = None
    """The variable that holds its Bearer token."""
    trusted: bool = False
    """Count its `readOnlyHint`."""
    read_only: ReadRules = Field(default_factory=list)
    """Names, globs and [rules](review.md#which-calls-are-reads), by its own names for its tools."""
    wait_seconds: float = Field(default=8, gt=0, le=600)
    """How long it may [hold up the others](mcp.md#when-a-server-fails) while it starts or gives a list."""
    client_features: list[ClientFeature] = Field(default_factory=lambda: list(_CLIENT_FEATURES))
    """What a handshake tells it that [clients can do](mcp.md#sampling-elicitation-and-roots). May add `"roots"`."""
    handshake: bool = False
    """Speak 2025-11-25 or older to it, even if it knows 2026-07-28."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("it needs either a command or a url")
        strays = self.model_fields_set & ({"args", "env", "pass_env", "cwd"} if self.url else {"api_key_env"})
        if strays:
            raise ValueError(f"{min(strays)} does not go with a {'url' if self.url else 'command'}")
        return self
