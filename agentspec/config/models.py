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


ToolFormatName = Literal["smollm2", "hermes", "llama3", "mistral"]
FastPath = Literal["attention", "fused", "graphs", "sampling", "host_cache"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Price(Settings):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)


class Model(Settings):
    drop: list[str] = Field(default_factory=list)
    price: Price | None = None
    max_queue: int = Field(default=256, ge=1)


class LocalModel(Model):
    kind: Literal["local"] = "local"
    model: str = Field(min_length=1)
    speculate: bool = True
    draft_model: str | None = Field(default=None, min_length=1)
    prefix_cache: bool = True
    precision: Literal["auto", "int8", "float32", "bfloat16", "float16"] = "auto"
    device: Annotated[str, AfterValidator(_device_name)] = "auto"
    kv_memory: ByteSize | None = None
    kv_host_memory: ByteSize | None = Field(default=None, ge=0)
    fast_paths: list[FastPath] = Field(default_factory=lambda: list(get_args(FastPath)))
    threads: int | None = Field(default=None, ge=1, le=1024)
    tool_format: ToolFormatName | None = None


class RemoteModel(Model):
    kind: Literal["openai", "responses", "anthropic"]
    model: str | None = None
    base_url: Annotated[str, AfterValidator(web_address)] | None = None
    api_key_env: Annotated[str, AfterValidator(variable_name)] | None = None
    api_key_from_caller: bool = False
    max_tokens: int | None = Field(default=None, ge=1)
    timeout: float = Field(default=600, gt=0)
    retries: int = Field(default=2, ge=0)
    requests_per_minute: int | None = Field(default=None, ge=1)
    max_concurrency: int | None = Field(default=None, ge=1)
    tool_format: ToolFormatName = "hermes"

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if self.api_key_env and self.api_key_from_caller:
            raise ValueError("it takes either api_key_env or api_key_from_caller")
        return self

    @property
    def url(self) -> str:
        return self.base_url or ("https://api.anthropic.com" if self.kind == "anthropic" else "https://api.openai.com")
