"""Builds the config that a command's arguments ask for."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from agentspec.config.explain import explain
from agentspec.config.file import load_config
from agentspec.config.models import LocalModelSettings
from agentspec.config.whole import Config
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json

DEFAULT_FILE = Path("agentspec.toml")
SIDE_CALLS = "claude-haiku*"
"""Claude Code asks for these models for its small jobs, which must not be sent to the expensive model."""

_KEYS = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY", "responses": "OPENAI_API_KEY"}
_KINDS_BY_NAME = {r"claude-[^/]*": "anthropic", r"(gpt-|o\d)[^/]*": "responses"}
_SPEC = re.compile(
    r"(?:(?P<kind>anthropic|openai|responses|local):)?(?P<model>.*?)(?:@(?P<url>https?://.*))?", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class WeakStrongFlags:
    """Holds `--weak` and `--strong`, and the flags that go with them."""

    weak: str
    strong: str
    read_only: tuple[str, ...] = ()
    shadow: bool = False


def entry_for(spec: str) -> Json:
    """Return the settings of a model that is written as [KIND:]MODEL[@URL]."""
    parts = _SPEC.fullmatch(spec)
    if parts is None or not parts["model"]:
        raise SetupError(f"{spec!r} names no model. Write one as [KIND:]MODEL[@URL].")
    model = parts["model"]
    if parts["url"]:  # a provider's key is not sent to another address
        return {"kind": parts["kind"] or "openai", "model": model, "base_url": parts["url"]}
    if re.search(r"@[\w.-]+(:\d+|/)", model) and not Path(model).is_dir():
        raise SetupError(f"The address in {spec!r} must begin with http:// or https://.")
    by_name = next((kind for pattern, kind in _KINDS_BY_NAME.items() if re.fullmatch(pattern, model)), None)
    kind = parts["kind"] or by_name
    if kind is None and "/" not in model and not Path(model).is_dir():
        raise SetupError(
            f"It is not clear where {spec!r} runs. Write anthropic:MODEL, openai:MODEL, responses:MODEL or MODEL@URL, "
            "or give a Hugging Face id or a folder."
        )
    entry = {"kind": kind or "local", "model": model}
    if kind in _KEYS:
        entry["api_key_env"] = _KEYS[kind]
    return entry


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
        "Name a model, as in `agentspec serve HuggingFaceTB/SmolLM2-360M-Instruct`, or two with --weak and "
        "--strong, or pass --config FILE."
    )


def _with_pair(config: Config, pair: WeakStrongFlags) -> Config:
    """Add a review for turns with tools and a cascade for the rest, and make the cascade the default entry."""
    specs = {"weak": pair.weak, "strong": pair.strong}
    added = {role: entry_for(spec) for role, spec in specs.items() if spec not in config.models}
    shared = {role: role if role in added else spec for role, spec in specs.items()}
    shared["mode"] = "shadow" if pair.shadow else "live"
    reads = {"read_only": list(pair.read_only), "presets": ["claude-code", "codex"]}
    added |= {
        "steps": {"kind": "review", **shared, **reads},
        "agent": {"kind": "cascade", **shared, "tool_turns": "steps"},
    }
    taken = [name for name in added if name in config.models]
    if taken:
        raise SetupError(f"--weak and --strong add an entry named {taken[0]!r}, and the config has one. Rename it.")
    strong = added.get("strong", {})
    if strong.get("kind") == "anthropic" and SIDE_CALLS not in config.models:
        added[SIDE_CALLS] = {name: value for name, value in strong.items() if name != "model"}
    try:
        models = Config.model_validate({"models": added}).models
    except ValidationError as error:
        raise SetupError("\n".join(problem for _, problem in explain(error.errors()))) from None
    return config.model_copy(update={"models": config.models | models, "default": "agent"})
