"""A client's request to a model, independent of any protocol."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import field
from typing import Any, Literal

from agentspec.core.jsontext import Json
from agentspec.core.messages import Message, OpaquePart, ToolCall, WithCacheControl
from agentspec.core.spans import Span
from agentspec.core.value import value
from agentspec.core.wire import WithOriginalJson


@value
class Tool(WithCacheControl):
    name: str
    description: str | None
    parameters: Json | None
    strict: bool = False
    freeform: bool = False
    """It takes plain text, not JSON."""
    grammar: str | None = None
    namespace: str | None = None

    @property
    def qualified_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


@value
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """With "required": the one tool that must be called."""
    parallel: bool = True


@value
class SamplingSettings:
    """None leaves a setting to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_p: float | None = None
    repetition_penalty: float | None = None


@value
class OutputFormat:
    schema: Json | None
    """None asks for any JSON object."""
    name: str | None = None
    strict: bool = True


@value
class ForkProbePrefix:
    """What a reply in progress has written. The model is to go on from there with a tool call, at once."""

    reasoning: str
    text: str


@value
class CompletionPrompts:
    """Texts to continue as they are, without a chat template."""

    prompts: tuple[str | tuple[int, ...], ...]
    """Each is a text or its tokens."""
    copies: int = 1
    """How many choices each prompt gets."""
    echo: bool = False
    """Each choice begins with its prompt."""


@value
class Credential:
    """A key as a client sent it."""

    key: str = field(repr=False)
    bearer: bool = False


@value
class EmbeddingRequest:
    body: Json
    by_name: bool
    """The client named this very entry."""
    credential: Credential | None = None


@value
class Request(WithOriginalJson):
    model: str
    messages: tuple[Message, ...]
    caller: str = ""
    """Who is asking. Every cache and store is scoped by it."""
    credential: Credential | None = field(default=None, compare=False)
    stream: bool = False
    tools: tuple[Tool | OpaquePart, ...] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """Report each token's log probability, and this many alternatives."""
    output: OutputFormat | None = None
    reasoning_effort: str | None = None
    untranslatable: tuple[str, ...] = ()
    """The names of what only the client's own protocol can say."""
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The headers to pass on to an upstream of the client's protocol. `query` is passed on likewise."""
    query: str = field(default="", compare=False)
    postscript: str | None = None
    """A last user message that the conversation will not keep. Caches end before it, and reasoning on it is lost."""
    unseen_turns: int | None = None
    """Where several models write one conversation: how many of its last replies this model has not been shown."""
    calls_are_checked: bool = False
    """The provider checks each call that its model writes, and the client runs no unchecked call but a read."""
    retry: bool = True
    """False where another model will answer if this one fails."""
    client_reads: Mapping[str, float | None] = field(default_factory=dict)
    """The tools that the client has declared read-only and would start on a guess, with the seconds that each takes."""
    prefetched_result: Callable[[ToolCall], Awaitable[str | None]] | None = field(
        default=None, compare=False, repr=False
    )
    """Waits for the text that a call of the reply will return, if the proxy has started that call early."""
    fork_id: str | None = None
    """Names a reply that may be forked, in its own request and in those of its probes."""
    probe: ForkProbePrefix | None = None
    span: Span = field(default_factory=Span, compare=False, repr=False)
    """The parent of the spans of all work for this request."""
    reasoning_budget: int | None = None
    """The most tokens of reasoning. 0 turns thinking off, as does an effort of "none" or "minimal"."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the model's chat template. They win over the effort and the budget."""
    completion: CompletionPrompts | None = None
    """A plain completion has this in place of messages."""
    cache_seconds: float | None = None
    """How long the client asks for its prompt to stay cached, if that is not the provider's usual time."""
    session: str | None = None
    """The client's own name for its session, which outlasts a compaction."""
    region: str | None = None
    """Where the model must run, if the client has restricted that."""
    stripped_protocol: str | None = None
    """The client's protocol, in a request that was stripped of its original JSON for another model."""
    refresh_body: bytes | None = field(default=None, repr=False)
    """A refresh of a prompt cache has this, ready to send, in place of messages."""

    def came_in(self, protocol: str) -> bool:
        """Return whether the client speaks this protocol, even if this is only a draft for its request."""
        return self.raw(protocol) is not None or self.stripped_protocol == protocol
