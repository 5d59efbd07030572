"""Defines the settings of a single model, local or remote."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, JsonValue, model_validator

from agentspec.adapters.providers.base import Location, Provider
from agentspec.adapters.providers.registry import PROVIDERS, provider_named
from agentspec.core.errors import suggestion

_FRAMING_HEADERS = ("host", "content-length", "content-type", "content-encoding", "transfer-encoding", "connection")
_CLIENTS_FIELDS = ("model", "messages", "input", "prompt", "stream")


def web_address(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL that begins with http:// or https://")
    return value


def variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        raise ValueError("it must be the name of an environment variable, not the key itself")
    return value


def _provider_name(value: str) -> str:
    if value not in PROVIDERS:
        raise ValueError(f"there is no provider {value!r}. {suggestion(value, list(PROVIDERS)).removesuffix('.')}")
    return value


def _extra_headers(headers: dict[str, str]) -> dict[str, str]:
    """Check an entry's headers, and return them with names in lower case. No message quotes a value."""
    for name, value in headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise ValueError("a header's name may hold only letters, digits, dots, hyphens and underscores")
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"{name} is set by the proxy itself")
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the value of {name} holds a line break or another character that no header has")
    return {name.lower(): value for name, value in headers.items()}


def _extra_fields(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in _CLIENTS_FIELDS:
        if name in fields:
            raise ValueError(f"it cannot set {name}, which the proxy writes for each request")
    return fields


def _device_name(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
        raise ValueError('it must be "auto", "cpu", "mps", "cuda" or "cuda:N"')
    return value


ToolFormatName = Literal[
    "deepseek_v3",
    "deepseek_v3_1",
    "deepseek_v4",
    "function_tags",
    "gemma4",
    "harmony",
    "hermes",
    "inkling",
    "key_value_tags",
    "lfm2",
    "llama3",
    "mistral",
    "mistral_args",
    "muse",
    "olmo3",
    "smollm2",
]
ServerName = Literal["vllm", "sglang", "llama.cpp"]
ThinkTags = Literal["auto", "split", "opened", "off"]
FastPath = Literal["attention", "fused", "int4", "graphs", "sampling", "host_cache"]


class Settings(BaseModel):
    # Only the whole config is validated at start-up, so each table's own validator can wait.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Price(Settings):
    """Gives a model's prices, in US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)
    cache_write_1h: float | None = Field(default=None, ge=0)


class ModelEntrySettings(Settings):
    """Holds the settings that local and remote models share."""

    drop: list[str] = Field(default_factory=list)
    """Names the [features that cannot be translated](protocols.md#refused-by-name) which should be left out instead of
    refused. For a remote model, top-level fields with these names are also removed from every request."""
    price: Price | None = None
    """Sets the price in US dollars for a million tokens: `{ input = 5, output = 25, cache_read = 0.5, cache_write =
    6.25, cache_write_1h = 10 }`. The cache's prices default to `input`, and the last to `cache_write`. If it is unset,
    the listed price is used, or 0 for a local model."""
    max_queue: int = Field(default=256, ge=1)
    """This many requests may wait for the model, in the order of their arrival. The next one gets a 429."""


def model_path(model: str, folder: Path = Path()) -> str:
    """Make a local model's path absolute, starting from `folder`. A Hugging Face id is returned as it is."""
    path = folder / Path(model).expanduser()
    if path.is_file():
        # A link keeps its name, by which the other parts of a split GGUF are found.
        return str(path.parent.resolve() / path.name)
    if path.is_dir() or model.startswith("."):
        return str(path.resolve())
    return model


class LocalModelSettings(ModelEntrySettings):
    kind: Literal["local"] = "local"
    model: str = Field(min_length=1)
    """Names the model, as a Hugging Face id, a folder or a [GGUF file](local-models.md#gguf). Set `HF_TOKEN` for a
    gated model."""
    speculate: bool = True
    """Turns on [speculative decoding](local-models.md#drafting)."""
    draft_model: str | None = Field(default=None, min_length=1)
    """Names a smaller model of the same vocabulary, which drafts tokens where none can be looked up."""
    prefix_cache: bool = True
    """Keeps the KV cache between requests, in memory and also on disk or in Redis."""
    idle_prefill: bool = True
    """Computes the known start of the next prompt in [idle time](local-models.md#idle-time), while a tool runs."""
    precision: Literal["auto", "int4", "int8", "float32", "bfloat16", "float16"] = "auto"
    """Sets the precision to `"int4"`, `"int8"` (CPU only), `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is int8
    on a CPU and bfloat16 on a GPU (float16 before Ampere)."""
    device: Annotated[str, AfterValidator(_device_name)] = "auto"
    """Runs the model on `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. `"auto"` takes a [GPU](gpu.md) if the model fits and
    runs on one, and otherwise the CPU."""
    kv_memory: ByteSize | None = None
    """Sets the memory budget of the KV cache, such as `"2GB"`. The default is described below. A budget that holds less
    than the model's context window shortens the window."""
    kv_host_memory: ByteSize | None = Field(default=None, ge=0)
    """On an NVIDIA card, this much pinned host memory holds evicted KV. 0 keeps none."""
    fast_paths: list[FastPath] = Field(default_factory=lambda: list(get_args(FastPath)))
    """Lists the [fast paths](gpu.md#fast-paths) to try on an NVIDIA card."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Sets the number of threads for the CPU kernels. By default there is one for each physical core."""
    tool_format: ToolFormatName | None = None
    """Names the model's [format of tool calls](local-chat.md#tool-calls). By default it is detected from the chat
    template."""


class RemoteModelSettings(ModelEntrySettings):
    kind: Literal["openai", "responses", "anthropic"]
    provider: Annotated[str, AfterValidator(_provider_name)] | None = None
    """Names the [provider](providers.md), which gives the default address, the usual key variable and the sign-in."""
    region: str | None = None
    """Sets the cloud's region, for [Bedrock](providers.md#amazon-bedrock) and [Vertex](providers.md#vertex-ai)."""
    project: str | None = None
    """Sets the Google Cloud project, for [Vertex](providers.md#vertex-ai)."""
    model: str | None = None
    """Sets the model name that is sent upstream. By default it is the name that the client used."""
    base_url: Annotated[str, AfterValidator(web_address)] | None = None
    """Sets the upstream's address. `/v1` is added unless the path has a version already. `HTTPS_PROXY` and `NO_PROXY`
    apply."""
    api_key_env: Annotated[str, AfterValidator(variable_name)] | None = None
    """Names the environment variable that holds the API key, if the upstream needs one. Keys never go in the file."""
    api_key_from_caller: bool = False
    """Sends [each caller's own key](production.md#keys) upstream, instead of one from `api_key_env`."""
    api_key_command: list[str] | None = Field(default=None, min_length=1, repr=False)
    """Gives a [program that prints the key](providers.md#a-key-from-a-command), and its arguments."""
    api_key_seconds: float = Field(default=300, gt=0)
    """The key from `api_key_command` is used for this many seconds, and then the command is run again."""
    headers: Annotated[dict[str, str], AfterValidator(_extra_headers)] = Field(default_factory=dict, repr=False)
    """Adds [these headers](providers.md#extra-headers-and-fields) to every request."""
    extra_body: Annotated[dict[str, JsonValue], AfterValidator(_extra_fields)] = Field(default_factory=dict, repr=False)
    """Adds [these fields](providers.md#extra-headers-and-fields) to every request for a reply."""
    max_tokens: int | None = Field(default=None, ge=1)
    """Caps the output limit that clients ask for."""
    timeout: float = Field(default=600, gt=0)
    """A request times out after the upstream has been silent for this many seconds."""
    retries: int = Field(default=2, ge=0)
    """A failed request is retried up to this many times, as long as no content has gone to the client."""
    requests_per_minute: int | None = Field(default=None, ge=1)
    """Sets a rate limit: at most this many requests go upstream in any 60 seconds, retries included."""
    max_concurrency: int | None = Field(default=None, ge=1)
    """At most this many requests to the upstream are open at once."""
    cache_seconds: float | None = Field(default=None, gt=0, le=86_400)
    """The provider keeps an idle prompt cached for this many seconds. By default it is the provider's own lifetime, or
    the one that the client asks for."""
    keep_warm: int = Field(default=0, ge=0, le=1000)
    """[Refreshes an idle conversation's prompt cache](caching.md#keep-an-idle-cache-warm) up to this many times,
    shortly before it would expire."""
    keep_warm_memory: ByteSize = Field(default=ByteSize(128_000_000), gt=0)
    """Sets the memory for the prompts that wait for a refresh, such as `"1GB"`. The oldest are dropped first."""
    cache_hints: bool = True
    """Adds [cache marks or a `prompt_cache_key`](caching.md#cache-marks-and-keys) where the client set none and a next
    turn is likely."""
    family: str | None = Field(default=None, min_length=1)
    """Names the [model's family](protocols.md#model-families), such as `"gpt-5.6"`, where its name does not show it.
    The family decides which settings the model is sent."""
    tool_format: ToolFormatName = "hermes"
    """Names the [format](local-chat.md#tool-calls) in which a [fork](prefetch.md#the-fork) opens a tool call for this
    model."""
    server: ServerName | None = None
    """With kind `"openai"`, says that the server is `"vllm"`, `"sglang"` or `"llama.cpp"`. Thinking and sampling
    settings are then sent in [that server's own fields](protocols.md#vllm-sglang-and-llamacpp)."""
    think_tags: ThinkTags = "auto"
    """With kind `"openai"`, says how to read [`<think>` tags in a reply](protocols.md#think-tags-in-a-reply): `"auto"`,
    `"split"`, `"opened"` or `"off"`."""
    websocket: bool | None = None
    """With kind `"responses"`, sends requests [over a WebSocket](protocols.md#websockets-toward-openai), with only each
    turn's new items. By default it is on for `api.openai.com` alone."""

    @model_validator(mode="before")
    @classmethod
    def _with_providers_server(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("kind") == "openai":
            server = provider_named(str(given.get("provider"))).server
            if server:
                return {"server": server} | given
        return given

    @model_validator(mode="after")
    def _fits_its_provider(self) -> Self:
        provider = self.provider_details
        if self.provider and self.kind not in provider.kinds:
            kinds = " or ".join(f'"{kind}"' for kind in provider.kinds)
            raise ValueError(f'provider = "{self.provider}" needs kind = {kinds}')
        for setting in ("region", "project"):
            if getattr(self, setting) is not None and setting not in provider.settings:
                names = " or ".join(f'"{name}"' for name, one in PROVIDERS.items() if setting in one.settings)
                raise ValueError(f"it takes {setting} only with provider = {names}")
        web_address(self.url)
        return self

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind != "openai" and (self.server or self.think_tags != "auto"):
            raise ValueError('it takes server and think_tags only with kind = "openai"')
        if self.kind != "responses" and self.websocket:
            raise ValueError('it takes websocket only with kind = "responses"')
        return self

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if self.api_key_env and self.api_key_from_caller:
            raise ValueError("it takes either api_key_env or api_key_from_caller")
        if self.api_key_command and (self.api_key_env or self.api_key_from_caller):
            raise ValueError("it takes api_key_command only without api_key_env and api_key_from_caller")
        return self

    @property
    def provider_details(self) -> Provider:
        return provider_named(self.provider)

    @property
    def location(self) -> Location:
        return Location(self.base_url, self.region, self.project)

    @property
    def url(self) -> str:
        if self.provider:
            return self.provider_details.address(self.location)
        if self.base_url:
            return self.base_url
        if self.kind == "anthropic":
            return "https://api.anthropic.com"
        return "https://api.openai.com"
