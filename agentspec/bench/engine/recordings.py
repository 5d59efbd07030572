"""Recorded episodes as turns for a local model."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.adapters.wire import chat
from agentspec.bench.episodes import Episode, read_episodes
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import Message, joined_text
from agentspec.core.request import Request


@dataclass(frozen=True, slots=True)
class RecordedEpisode:
    task: str | None
    request: Request
    """A request that holds every message of the episode."""
    flat: list[Json]
    """The same messages with tools and calls written into the text, so that every server reads the same tokens."""

    def turns(self) -> Iterator[tuple[Request, Message]]:
        messages = self.request.messages
        for index, reply in enumerate(messages):
            if reply.role == "assistant" and index:
                yield replace(self.request, messages=messages[:index]), reply

    def flat_turns(self, prompt_builder: PromptBuilder, window: int) -> Iterator[Json]:
        """Yield a request for each turn, as long as they fit the context window.

        Each allows a token for every three characters of its recorded reply.
        """
        for index, reply in enumerate(self.flat):
            if reply["role"] == "assistant" and index:
                limit = len(reply["content"]) // 3 + 1
                body = {"messages": self.flat[:index], "temperature": 0, "max_tokens": limit}
                if len(tokens_of(body, prompt_builder)) + limit > window:
                    return
                yield body


def tokens_of(body: Json, prompt_builder: PromptBuilder) -> list[int]:
    return prompt_builder.prompt(chat.CODEC.read_request(body | {"model": "any"})).tokens


def read_files(paths: list[Path]) -> dict[str, list[RecordedEpisode]]:
    stems = [path.stem for path in paths]
    return {path.stem if stems.count(path.stem) == 1 else str(path): read_recordings(path) for path in paths}


def read_recordings(path: Path) -> list[RecordedEpisode]:
    """Read a file's episodes.

    Of those whose ids are NAME-TASK-TRIAL, only the first trial is kept, because the drafter learns text.
    """
    firsts: dict[object, RecordedEpisode] = {}
    for number, recording in enumerate(map(_recording_of, read_episodes(path))):
        firsts.setdefault(recording.task or number, recording)
    return list(firsts.values())


def _recording_of(episode: Episode) -> RecordedEpisode:
    body: Json = {"model": "any", "messages": episode.messages}
    flat = list(map(_flat, episode.messages))
    if episode.tools:
        body["tools"] = episode.tools
        flat[0]["content"] += f"\n<tools>{json.dumps(episode.tools)}</tools>"
    trial = re.fullmatch(r"(.+-\d+)-\d+", episode.id or "")
    return RecordedEpisode(trial[1] if trial else None, chat.CODEC.read_request(body), flat)


def _flat(message: Json) -> Json:
    as_user = {"model": "any", "messages": [{"role": "user", "content": message.get("content") or ""}]}
    text = joined_text(part for parsed in chat.CODEC.read_request(as_user).messages for part in parsed.parts)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    if calls:
        written = [{"name": call["name"], "arguments": object_or_none(call["arguments"]) or {}} for call in calls]
        text += f"<tool_call>{json.dumps(written)}</tool_call>"
    return {"role": "user" if message["role"] == "tool" else message["role"], "content": text}
