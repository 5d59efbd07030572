"""`agentspec init`: writes a commented config for a client and a provider."""

import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from agentspec.config import LocalModelSettings, RemoteModelSettings
from agentspec.config.command_line import SIDE_CALLS, WeakStrongFlags, config_for, entry_for
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json

PROVIDERS = {"anthropic": ("claude-haiku-4-5", "claude-opus-5-5"), "openai": ("gpt-5.6-luna", "gpt-5.6")}
"""Each provider's default weak and strong models."""

_BASE_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True, slots=True)
class StarterClientSettings:
    """What `agentspec init` needs to know about one kind of client."""

    how_to_run: str = f"Set the client's base_url to {_BASE_URL}/v1. Any API key will do."
    opening_tokens: int = 0
    """The size of its first request with a one-line task, at 4 bytes a token."""
    has_preset: bool = False


CLIENTS = {
    "claude-code": StarterClientSettings(
        f"ANTHROPIC_BASE_URL={_BASE_URL} ANTHROPIC_API_KEY=unused claude", 13_000, has_preset=True
    ),
    "codex": StarterClientSettings(
        "AGENTSPEC_KEY=unused codex --model agent -c model_provider=agentspec -c web_search=disabled -c "
        f"""'model_providers.agentspec={{name="agentspec",base_url="{_BASE_URL}/v1",env_key="AGENTSPEC_KEY",wire_api="responses"}}'""",
        11_000,
        has_preset=True,
    ),
    **dict.fromkeys(("langchain", "agents-sdk", "pydantic-ai", "other"), StarterClientSettings()),
}

_TEMPLATE = """\
# Start the proxy with `agentspec serve`, and then the agent:
#   {how_to_run}
# `agentspec report` shows how often the strong model agreed with the drafts, and what that saved.

default = "agent"  # answers every model name that has no entry of its own

# Drafts. Keys come from the environment.
[models.weak]
{weak}

# Has the last word on every write and every answer.
[models.strong]
{strong}
{side_calls}
# Turns with tools. The weak model's reads go out at once; all else waits for the strong model's review.
[models.steps]
kind = "review"
weak = "weak"
strong = "strong"
mode = "{mode}"  # "live" uses the drafts; in "shadow" the strong model answers, and a sample is only judged
{presets}read_only = {read_only}  # tools that change nothing, by name or glob; any other is a write
max_steps = 6  # unreviewed steps in a row
optimize = "latency"  # or "cost": drafting stops wherever it loses by this measure
daily_budget = 2  # US dollars a day, at most, for judging samples

# Turns without tools. The strong model accepts the weak model's answer, or writes its own.
[models.agent]
kind = "cascade"
weak = "weak"
strong = "strong"
mode = "{mode}"
tool_turns = "steps"
skip = false  # true lets the weak model answer short, simple asks alone
"""


def write_starter(client_name: str, pair: WeakStrongFlags, path: Path, *, replace: bool) -> None:
    client = CLIENTS[client_name]
    config = config_for(None, None, pair)
    entries = {
        role: _with_absolute_path(entry_for(spec)) for role, spec in (("weak", pair.weak), ("strong", pair.strong))
    }
    side_calls = ""
    if client_name == "claude-code":
        side_calls = _side_calls(entries["weak"], entries["strong"])
    presets = ""
    if client.has_preset:
        presets = f'presets = ["{client_name}"]  # its reads in the workspace, also by shell\n'
    text = _TEMPLATE.format(
        how_to_run=client.how_to_run,
        weak=_toml(entries["weak"]),
        strong=_toml(entries["strong"]),
        side_calls=side_calls,
        mode="shadow" if pair.shadow else "live",
        presets=presets,
        read_only=_toml_value(list(pair.read_only)),
    )
    warning = _context_window_warning(client_name, config.model_behind("weak"))
    try:
        with path.open("w" if replace else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SetupError(f"{path} exists. Pass --force to replace it, or another --output.") from None
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    keys = sorted({entry["api_key_env"] for entry in entries.values() if "api_key_env" in entry})
    next_step = f"Export {' and '.join(keys)}, start" if keys else "Start"
    print(f"Wrote {path}. {next_step} `agentspec serve`, and then the agent:")
    print(f"  {client.how_to_run}")
    if not (client.has_preset or pair.read_only):
        print("List your read-only tools under read_only: until then, every call waits for a review.")
    if warning:
        print(f"Warning: {warning}", file=sys.stderr)


def _side_calls(weak: Json, strong: Json) -> str:
    table = f'[models."{SIDE_CALLS}"]'
    if strong["kind"] == "anthropic":
        forwarded = {name: value for name, value in strong.items() if name != "model"}
        return f"\n# What Claude Code asks of Haiku goes to Haiku, as without the proxy.\n{table}\n{_toml(forwarded)}\n"
    advice = "To give Claude Code's Haiku jobs to the weak model, with no review even of their writes:"
    return "".join(f"\n# {line}" for line in (advice, table, *_toml(weak).split("\n"))) + "\n"


def _context_window_warning(client_name: str, weak: LocalModelSettings | RemoteModelSettings) -> str | None:
    needed = CLIENTS[client_name].opening_tokens
    if not needed:
        return None
    opening = f"{client_name} opens with a prompt of about {needed:,} tokens"
    window = _context_window(weak)
    if window is None:
        return f"{opening}, and the context window of {weak.model} is not known. Check that it is well above that."
    if window < 2 * needed:
        share = "every turn" if window <= needed else "all but the first few turns"
        return f"{opening}, and {weak.model} holds {window:,}. The strong model would take {share}."
    return None


def _context_window(model: LocalModelSettings | RemoteModelSettings) -> int | None:
    """Return the model's context window, if it is known. The imports are here because both are slow."""
    if isinstance(model, RemoteModelSettings):
        from agentspec.telemetry.prices import listed_context_window

        return listed_context_window(model.model or "", model.url)
    if find_spec("transformers") is None or find_spec("torch") is None:
        return None
    from agentspec.engine.hub import find_checkpoint

    return find_checkpoint(model.model).context_window


def _with_absolute_path(entry: Json) -> Json:
    """Make a local model's folder absolute.

    Paths in a config are relative to the file, and those in a command are not.
    """
    folder = Path(entry["model"]).expanduser()
    if entry["kind"] == "local" and folder.is_dir():
        return entry | {"model": str(folder.resolve())}
    return entry


def _toml(entry: Json) -> str:
    return "\n".join(f"{name} = {_toml_value(value)}" for name, value in entry.items())


def _toml_value(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
