"""The settings of a single model."""

import re
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, model_validator


def web_address(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL that begins with http:// or https://")
    return value


def variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        raise ValueError("it must be the name of an environment variable, not the key itself")
    return value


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
FastPath = Literal["attention", "fused", "graphs", "sampling", "host_cache"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Price(Settings):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)


class ModelEntrySettings(Settings):
    drop: list[str] = Field(default_factory=list)
    """Names of [what cannot be carried](protocols.md#refused-by-name), to leave out in place of refusing. For a remote
    model, top-level fields with these names are also removed from every request."""
    price: Price | None = None
    """US dollars for a million tokens: `{ input = 5, output = 25, cache_read = 0.5, cache_write = 6.25 }`. The last two
    default to `input`. Without it: the listed price, or 0 for a local model."""
    max_queue: int = Field(default=256, ge=1)
    """Requests that may wait for the model, first come first served. The next gets a 429."""


class LocalModelSettings(ModelEntrySettings):
    kind: Literal["local"] = "local"
    model: str = Field(min_length=1)
    """A Hugging Face id or a folder. Set `HF_TOKEN` for a gated model."""
    speculate: bool = True
    """[Draft tokens](local-models.md#drafting)."""
    draft_model: str | None = Field(default=None, min_length=1)
    """A smaller model of the same vocabulary, to draft where nothing can be looked up."""
    prefix_cache: bool = True
    """Keep KV between requests, in memory and beyond."""
    precision: Literal["auto", "int8", "float32", "bfloat16", "float16"] = "auto"
    """`"int8"` (CPU only), `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is int8 on a CPU and bfloat16 on a GPU
    (float16 before Ampere)."""
    device: Annotated[str, AfterValidator(_device_name)] = "auto"
    """`"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. `"auto"` takes a [GPU](gpu.md) if torch can run on one."""
    kv_memory: ByteSize | None = None
    """The KV budget, such as `"2GB"`; by default as below. If it holds less than the model's context window, it is the
    window."""
    kv_host_memory: ByteSize | None = Field(default=None, ge=0)
    """On an NVIDIA card: pinned host memory for evicted KV. 0 keeps none."""
    fast_paths: list[FastPath] = Field(default_factory=lambda: list(get_args(FastPath)))
    """On an NVIDIA card: the [paths](gpu.md#fast-paths) to try."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of the CPU kernels. By default, one for each physical core."""
    tool_format: ToolFormatName | None = None
    """One of the [formats of tool calls](local-chat.md#tool-calls). By default the chat template shows which."""


class RemoteModelSettings(ModelEntrySettings):
    kind: Literal["openai", "responses", "anthropic"]
    model: str | None = None
    """The name sent upstream. By default, the one that the client used."""
    base_url: Annotated[str, AfterValidator(web_address)] | None = None
    """`/v1` is added unless the path has a version already. `HTTPS_PROXY` and `NO_PROXY` apply."""
    api_key_env: Annotated[str, AfterValidator(variable_name)] | None = None
    """The environment variable that holds the key, if it needs one. Keys never go in the file."""
    api_key_from_caller: bool = False
    """Send [each caller's own key](production.md#keys) in its place."""
    max_tokens: int | None = Field(default=None, ge=1)
    """A ceiling on the output limit that clients ask for."""
    timeout: float = Field(default=600, gt=0)
    """Seconds of silence before the request fails."""
    retries: int = Field(default=2, ge=0)
    """Further tries, while no content has gone out."""
    requests_per_minute: int | None = Field(default=None, ge=1)
    """In any 60 seconds, retries included."""
    max_concurrency: int | None = Field(default=None, ge=1)
    """Requests open at once."""
    tool_format: ToolFormatName = "hermes"
    """How a [fork](prefetch.md#the-fork) opens a call for this model. The choices are as above."""
    server: ServerName | None = None
    """With kind `"openai"`: `"vllm"`, `"sglang"` or `"llama.cpp"`. Thinking and sampling settings are then sent in
    [that server's own fields](protocols.md#vllm-sglang-and-llamacpp)."""
    think_tags: ThinkTags = "auto"
    """With kind `"openai"`: how to read [`<think>` tags in a reply](protocols.md#think-tags-in-a-reply). `"auto"`,
    `"split"`, `"opened"` or `"off"`."""

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind != "openai" and (self.server or self.think_tags != "auto"):
            raise ValueError('it takes server and think_tags only with kind = "openai"')
        return self

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if self.api_key_env and self.api_key_from_caller:
            raise ValueError("it takes either api_key_env or api_key_from_caller")
        return self

    @property
    def url(self) -> str:
        return self.base_url or ("https://api.anthropic.com" if self.kind == "anthropic" else "https://api.openai.com")
