"""Writes a commented config for a client and a provider, and says how to use it."""

import json
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from agentspec.config import LocalModelSettings, RemoteModelSettings
from agentspec.config.command_line import (
    SIDE_CALLS,
    config_for,
    entry_for,
    strong_entry_for,
    with_callers_key_if_none,
    without_model,
)
from agentspec.config.models import model_path
from agentspec.config.providers import draft_settings_for
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.starter.models import Confirm, StarterFlags, choose_pair, describe_pair

_BASE_URL = "http://127.0.0.1:8000"
_UNCHECKED_READS = (
    "In auto mode, Anthropic checks each call that its model makes. Drafted reads skip that check: Read, Glob, Grep, "
    "ToolSearch, and shell commands that only read the workspace. Every other call comes from the strong model, "
    "checked."
)
_DRAFT_SETTING_COMMENTS = {
    "draft_history": "tokens of history for the weak model, whose host gives little or no discount on cached input",
    "draft_effort": "the least that the weak model can think",
}


@dataclass(frozen=True, slots=True)
class StarterClientSettings:
    """What `agentspec init` needs to know about one kind of client."""

    how_to_run: str = f"Set the client's base_url to {_BASE_URL}/v1, and keep its model. Any API key will do."
    opening_tokens: int = 0
    """The size of its first request with a one-line task, at 4 bytes a token."""
    has_preset: bool = False
    provider: str | None = None
    """The provider whose models it asks for."""
    how_to_run_signed_in: str | None = None
    """How to run it so that it sends its own sign-in, if the provider's API takes that."""


CLIENTS = {
    "claude-code": StarterClientSettings(
        f"ANTHROPIC_BASE_URL={_BASE_URL} ANTHROPIC_API_KEY=unused claude",
        13_000,
        has_preset=True,
        provider="anthropic",
        how_to_run_signed_in=f"ANTHROPIC_BASE_URL={_BASE_URL} claude",
    ),
    "codex": StarterClientSettings(
        "AGENTSPEC_KEY=unused codex -c model_provider=agentspec -c web_search=disabled -c "
        f"""'model_providers.agentspec={{name="agentspec",base_url="{_BASE_URL}/v1",env_key="AGENTSPEC_KEY",wire_api="responses"}}'""",
        11_000,
        has_preset=True,
        provider="openai",
    ),
    "mini-swe-agent": StarterClientSettings(
        f"OPENAI_API_BASE={_BASE_URL}/v1 ANTHROPIC_API_BASE={_BASE_URL} mini", has_preset=True
    ),
    **dict.fromkeys(("langchain", "langgraph", "agents-sdk", "pydantic-ai", "other"), StarterClientSettings()),
}

_TEMPLATE = """\
# Start the proxy with `agentspec serve`, and then the agent:
#   {how_to_run}
# `agentspec report` shows how often the strong model agreed with the drafts, and what that saved.

default = "agent"  # answers every model name that has no entry of its own

# Drafts. Keys come from the environment.
[models.weak]
{weak}

# Has the last word on every write and every answer. With no `model`, it is the one that the client asks for.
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
{draft_settings}max_steps = 6  # unreviewed steps in a row
optimize = "latency"  # or "cost": drafting stops wherever it loses by this measure
# max_extra_cost = 0.05  # the share more that it may cost, to save time; `agentspec doctor --measure` shows the trade
daily_budget = 2  # US dollars a day, at most, for judging samples

# Turns without tools. The strong model accepts the weak model's answer, or writes its own.
[models.agent]
kind = "cascade"
weak = "weak"
strong = "strong"
mode = "{mode}"
{draft_settings}tool_turns = "steps"
skip = false  # true lets the weak model answer short, simple asks alone
"""


def write_starter(flags: StarterFlags, path: Path, confirm: Confirm | None, *, replace: bool) -> None:
    """Write the config, and print what it means and how to use it. `confirm` is None where nobody can be asked."""
    client = CLIENTS[flags.client]
    if path.exists() and not replace:
        raise SetupError(f"{path} exists. Pass --force to replace it, or another --output.")
    pair = choose_pair(flags, client.provider, confirm)
    config = config_for(None, None, pair)
    weak = _with_absolute_path(entry_for(pair.weak))
    strong = _with_absolute_path(strong_entry_for(pair, weak))
    how_to_run = client.how_to_run
    if client.how_to_run_signed_in and pair.strong is None:
        strong = with_callers_key_if_none(strong)
        if strong.get("api_key_from_caller"):
            how_to_run = client.how_to_run_signed_in
    warning = _context_window_warning(flags.client, config.model_behind("weak"))
    _write(path, _config_text(flags, weak, strong, how_to_run), replace=replace)

    print(f"Wrote {path}.")
    for sentence in describe_pair(weak, strong, was_weak_named=flags.weak is not None):
        print(sentence)
    if flags.client == "claude-code" and strong["kind"] == "anthropic":
        print(_UNCHECKED_READS)
    if not (client.has_preset or flags.read_only):
        print("List your read-only tools under read_only: until then, every call waits for a review.")
    print(f"\n{_first_step(weak, strong)} `agentspec serve`, and then the agent:")
    print(f"  {how_to_run}")
    print("`agentspec doctor --measure` times both models, and says what they can give.")
    if warning:
        print(f"Warning: {warning}", file=sys.stderr)


def _config_text(flags: StarterFlags, weak: Json, strong: Json, how_to_run: str) -> str:
    side_calls = ""
    if flags.client == "claude-code":
        side_calls = _side_calls(weak, strong)
    presets = ""
    if CLIENTS[flags.client].has_preset:
        presets = f'presets = ["{flags.client}"]  # its reads in the workspace, also by shell\n'
    if flags.client == "claude-code":
        presets = f"# In auto mode only the preset's reads are drafted, and they skip Anthropic's check.\n{presets}"
    draft_settings = [
        f"{name} = {_toml_value(value)}  # {_DRAFT_SETTING_COMMENTS[name]}\n"
        for name, value in draft_settings_for(weak).items()
    ]
    return _TEMPLATE.format(
        how_to_run=how_to_run,
        weak=_toml(weak),
        strong=_toml(strong),
        side_calls=side_calls,
        mode="shadow" if flags.shadow else "live",
        presets=presets,
        read_only=_toml_value(list(flags.read_only)),
        draft_settings="".join(draft_settings),
    )


def _write(path: Path, text: str, *, replace: bool) -> None:
    try:
        with path.open("w" if replace else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def _first_step(weak: Json, strong: Json) -> str:
    variables = {entry["api_key_env"] for entry in (weak, strong) if "api_key_env" in entry}
    missing = sorted(name for name in variables if not os.environ.get(name, "").strip())
    if missing:
        return f"Export {' and '.join(missing)}, start"
    return "Start"


def _side_calls(weak: Json, strong: Json) -> str:
    table = f'[models."{SIDE_CALLS}"]'
    if strong["kind"] == "anthropic":
        forwarded = without_model(strong)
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
    """Make a local model's path absolute.

    Paths in a config are relative to the file, and those in a command are not.
    """
    if entry["kind"] != "local":
        return entry
    return entry | {"model": model_path(entry["model"])}


def _toml(entry: Json) -> str:
    return "\n".join(f"{name} = {_toml_value(value)}" for name, value in entry.items())


def _toml_value(value: str | int | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
