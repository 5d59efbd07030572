"""Builds the config that a command's arguments ask for."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from agentspec.config.explain import explain
from agentspec.config.file import load_config
from agentspec.config.models import LocalModelSettings
from agentspec.config.providers import FAST_HOSTS, PROVIDERS, draft_settings_for
from agentspec.config.whole import Config
from agentspec.core.effects.presets import PRESETS
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json

DEFAULT_FILE = Path("agentspec.toml")
SIDE_CALLS = "claude-haiku*"
"""Claude Code asks for these models for its small jobs, which must not be sent to the expensive model."""

_KEYS = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY", "responses": "OPENAI_API_KEY"}
_KINDS_BY_NAME = {r"claude-[^/]*": "anthropic", r"(gpt-|o\d)[^/]*": "responses"}
_SPEC = re.compile(
    r"(?:(?P<kind>anthropic|openai|responses|local|cerebras|groq):)?(?P<model>.*?)(?:@(?P<url>https?://.*))?", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class WeakStrongFlags:
    """Holds `--weak` and `--strong`, and the flags that go with them."""

    weak: str
    strong: str | None = None
    """None stands for the model that the client asks for."""
    read_only: tuple[str, ...] = ()
    shadow: bool = False
    provider: str | None = None
    """Names the provider of the model that the client asks for."""


def entry_for(spec: str) -> Json:
    """Return the settings of a model that is written as [KIND:]MODEL[@URL]."""
    parts = _SPEC.fullmatch(spec)
    if parts is None or not parts["model"]:
        raise SetupError(f"{spec!r} names no model. Write one as [KIND:]MODEL[@URL].")
    model = parts["model"]
    host = FAST_HOSTS.get(parts["kind"])
    if parts["url"]:  # a provider's key is not sent to another address
        kind_there = host.kind if host else parts["kind"]
        return {"kind": kind_there or "openai", "model": model, "base_url": parts["url"]}
    if re.search(r"@[\w.-]+(:\d+|/)", model) and not Path(model).exists():
        raise SetupError(f"The address in {spec!r} must begin with http:// or https://.")
    if host:
        return {"kind": host.kind, "model": model, "base_url": host.base_url, "api_key_env": host.key_variable}
    by_name = next((kind for pattern, kind in _KINDS_BY_NAME.items() if re.fullmatch(pattern, model)), None)
    kind = parts["kind"] or by_name
    if not parts["kind"] and model.endswith(".gguf"):
        kind = "local"
    if kind is None and "/" not in model and not Path(model).is_dir():
        raise SetupError(
            f"It is not clear where {spec!r} runs. Write anthropic:MODEL, openai:MODEL, responses:MODEL, "
            "cerebras:MODEL, groq:MODEL or MODEL@URL, or give a Hugging Face id, a folder or a GGUF file."
        )
    entry = {"kind": kind or "local", "model": model}
    if kind in _KEYS:
        entry["api_key_env"] = _KEYS[kind]
    return entry


def strong_entry_for(pair: WeakStrongFlags, weak: Json) -> Json:
    """Return the strong entry's settings. Unless `--strong` names a model, it sends on the name that the client used.

    Its provider is the one that is named, or else the weak model's, or else the only one whose key is set.
    """
    if pair.strong:
        return entry_for(pair.strong)
    name = pair.provider
    is_at_fast_host = any(weak.get("base_url") == host.base_url for host in FAST_HOSTS.values())
    if name is None and weak.get("kind") in _KEYS and not is_at_fast_host:
        return without_model(weak)
    provider = PROVIDERS[name or provider_by_key()]
    return {"kind": provider.kind, "api_key_env": provider.key_variable}


def with_callers_key_if_none(strong: Json) -> Json:
    """Return an entry that passes on the client's own sign-in, if this one is Anthropic's and its key is not set."""
    anthropic = PROVIDERS["anthropic"]
    if strong.get("api_key_env") != anthropic.key_variable or anthropic.has_key:
        return strong
    return {"kind": anthropic.kind, "api_key_from_caller": True}


def provider_by_key() -> str:
    """Return the name of the only provider of strong models whose key is set."""
    with_keys = [name for name, provider in PROVIDERS.items() if provider.has_key]
    if len(with_keys) != 1:
        choices = " or ".join(f"--provider {name}" for name in PROVIDERS)
        raise SetupError(f"It is not clear where the strong model runs. Pass {choices}, or name it with --strong.")
    return with_keys[0]


def without_model(entry: Json) -> Json:
    return {name: value for name, value in entry.items() if name != "model"}


def config_if_any(path: Path | None) -> Config:
    """Load the named config, or else the one in the current folder. Return the defaults if there is neither."""
    if path:
        return load_config(path)
    if DEFAULT_FILE.exists():
        return load_config(DEFAULT_FILE)
    return Config()


def config_for(model: str | None, path: Path | None, pair: WeakStrongFlags | None = None) -> Config:
    if model and pair:
        raise SetupError("Give either MODEL or --weak and --strong.")
    if not (model or pair) and path is None and DEFAULT_FILE.exists():
        path = DEFAULT_FILE
    config = load_config(path) if path else Config()
    if model:  # unless the file has its own default, this model answers every name
        models = {model: LocalModelSettings(model=model), **config.models}
        config = config.model_copy(update={"models": models, "default": config.default or model})
    if pair:
        config = _with_pair(config, pair)
    if config.models:
        return config
    if path:
        raise SetupError(f"{path} names no models. Add a [models.NAME] table.")
    raise SetupError(
        "Name a model, as in `agentspec serve HuggingFaceTB/SmolLM2-360M-Instruct`, or one that drafts with "
        "--weak, or pass --config FILE."
    )


def _with_pair(config: Config, pair: WeakStrongFlags) -> Config:
    """Add a review for turns with tools and a cascade for the rest, and make the cascade the default entry."""
    specs = {"weak": pair.weak, "strong": pair.strong}
    added = {role: entry_for(spec) for role, spec in specs.items() if spec and spec not in config.models}
    weak = added.get("weak", {})
    if pair.strong is None:
        added["strong"] = with_callers_key_if_none(strong_entry_for(pair, weak))
    shared: Json = {role: role if role in added else spec for role, spec in specs.items()}
    shared["mode"] = "shadow" if pair.shadow else "live"
    shared |= draft_settings_for(weak)
    reads = {"read_only": list(pair.read_only), "presets": list(PRESETS)}
    added |= {
        "steps": {"kind": "review", **shared, **reads},
        "agent": {"kind": "cascade", **shared, "tool_turns": "steps"},
    }
    taken = [name for name in added if name in config.models]
    if taken:
        raise SetupError(f"--weak and --strong add an entry named {taken[0]!r}, and the config has one. Rename it.")
    strong = added.get("strong", {})
    if strong.get("kind") == "anthropic" and SIDE_CALLS not in config.models:
        added[SIDE_CALLS] = without_model(strong)
    try:
        models = Config.model_validate({"models": added}).models
    except ValidationError as error:
        raise SetupError("\n".join(problem for _, problem in explain(error.errors()))) from None
    return config.model_copy(update={"models": config.models | models, "default": "agent"})
