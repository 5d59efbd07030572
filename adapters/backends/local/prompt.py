"""A request as the tokens that a model continues."""

import json
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from agentspec.adapters.backends.local.clock import ConversationClock, date_fields, with_fixed_clock
from agentspec.adapters.backends.local.formats import END_THINK, THINK, before_a_call, find_format
from agentspec.adapters.backends.local.turns import template_tools, template_turns, with_calls_as_text
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.errors import InvalidRequestError, SetupError
from agentspec.core.messages import Message, Text, ToolCall, joined_text
from agentspec.core.request import Probe, Request, Tool
from agentspec.engine.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    begun: str
    """The start of the reply, written for the model to force a tool call."""
    thinking: bool
    """The template has opened the reasoning."""


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    if not (checkpoint.folder / "tokenizer.json").is_file():
        raise SetupError(f"{checkpoint.name} has no tokenizer.json. Save its tokenizer with transformers.")
    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception
        raise SetupError(f"{checkpoint.name} has a tokenizer that cannot be read: {error}") from error


class Prompter:
    def __init__(self, checkpoint: Checkpoint, tool_format: str | None = None) -> None:
        self._tokenizer = read_tokenizer(checkpoint)
        if not self._tokenizer.chat_template:
            raise SetupError(f"{checkpoint.name} has no chat template. Use the model's Instruct or Chat version.")
        stated = (
            checkpoint.generation.get("eos_token_id"),
            checkpoint.config.eos_token_id,
            self._tokenizer.eos_token_id,
        )
        self.end_tokens: set[int] = {
            token for one in stated for token in (one if isinstance(one, list) else [one]) if token is not None
        }
        if not self.end_tokens:
            raise SetupError(f"{checkpoint.name} has no token that ends a reply. Set eos_token_id in its config.json.")
        self.form = find_format(str(self._tokenizer.chat_template), tool_format)
        self.can_think = THINK in str(self._tokenizer.chat_template)
        markers = (self.form.opening, self.form.closing, THINK, END_THINK)
        self.vocabulary = Vocabulary(checkpoint.name, self._tokenizer.backend_tokenizer, shown=markers)
        self._clock = ConversationClock()
        self._shows_calls = True
        self._shows_calls = self._renders_a_call()

    def _renders_a_call(self) -> bool:
        call = Message("assistant", (ToolCall("a", "probe", '{"key": "past_value"}'),))
        request = Request("", (Message("user", (Text("Hello."),)),), tools=(Tool("probe", None, None),))
        try:
            return "past_value" in self.render(request, call)
        except InvalidRequestError:
            return True

    def prompt(self, request: Request) -> Prompt:
        text, begun = self.render(request), self._forced_call(request)
        thinking = text.rstrip().endswith(THINK)
        if begun and thinking:
            text, thinking = f"{text}\n{END_THINK}\n\n", False
        elif begun and self.can_think and not text.rstrip().endswith(END_THINK):
            text += f"{THINK}\n\n{END_THINK}\n\n"
        return Prompt(self.vocabulary.encode(text + begun), begun, thinking)

    def forked(self, request: Request, probe: Probe, so_far: list[int]) -> Prompt:
        """`so_far`: the tokens of a prompt and of its reply in progress."""
        begun = self.form.call_start
        tokens = so_far + self.vocabulary.encode(before_a_call(probe)) + self.vocabulary.encode(begun)
        return Prompt(tokens, begun, thinking=False)

    def with_reply(self, request: Request, reply: Message) -> tuple[list[int], list[int]]:
        """The tokens of a prompt, and those by which the model would give this reply at once and stop."""
        request = replace(request, reasoning_effort="none")
        prompt, whole = self.render(request), self.render(request, reply)
        shared = next(
            (at for at, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt)
        )
        written = self.vocabulary.encode(whole[shared:])
        end = next((at for at, token in enumerate(written, 1) if token in self.end_tokens), len(written))
        return self.vocabulary.encode(whole[:shared]), written[:end]

    def render(self, request: Request, reply: Message | None = None) -> str:
        # Also under tool_choice "none": the prefix stays cached, and the sampler keeps calls out.
        tools = template_tools(request.tools)
        if tools and "[ARGS]" in str(self._tokenizer.chat_template):
            raise InvalidRequestError("This model writes tool calls with [ARGS], which is not supported.", "tools")
        # Last, so that a change of format leaves the conversation cached.
        notes = [Message("user", (Text(note),)) for note in (request.postscript, _format_note(request)) if note]
        turns = template_turns([*request.messages, *notes, *filter(None, [reply])], tools, self.form)
        if not self._shows_calls:
            turns = [with_calls_as_text(turn, self.form) for turn in turns]
        opening = next((joined_text(message.parts) for message in request.messages if message.role == "user"), "")
        source = self._tokenizer.get_chat_template(tools=tools or None)
        day = self._clock.day_of(hash((request.caller, opening)))
        options: dict[str, Any] = {"chat_template": with_fixed_clock(source), "date_fields": date_fields(source, day)}
        if request.reasoning_effort is not None:
            options["enable_thinking"] = request.reasoning_effort not in ("none", "minimal")
        options |= self.form.template_options
        try:
            text: str = self._tokenizer.apply_chat_template(
                self.vocabulary.as_plain_text(turns),
                tools=self.vocabulary.as_plain_text(tools) if tools and self.form.instructions is None else None,
                add_generation_prompt=reply is None,
                tokenize=False,
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidRequestError(
                f"The model's chat template refuses these messages: {error}", "messages"
            ) from error
        return text

    def banned(self, request: Request) -> tuple[list[int], list[int]]:
        """The tokens that would begin a forbidden call: as a reply's first, and anywhere."""
        if request.tool_choice.mode != "none" or not request.tools or request.output:
            return [], []
        opening = self.vocabulary.encode(self.form.opening)
        return self.vocabulary.encode(self.form.call_start)[:1], opening if len(opening) == 1 else []

    def _forced_call(self, request: Request) -> str:
        """The start of a required call, as far as it is fixed."""
        if request.tool_choice.mode != "required":
            return ""
        tools = [tool.name for tool in request.tools if isinstance(tool, Tool)]
        name, *others = [request.tool_choice.name] if request.tool_choice.name else tools or [""]
        named = f' {json.dumps(name, ensure_ascii=False)}, "{self.form.arguments_key}":'
        return self.form.call_start + ("" if others or not name else named)


def _format_note(request: Request) -> str | None:
    """A model that is held to a schema without seeing it has to guess what the keys are for."""
    if request.output is None or request.tool_choice.mode == "required":
        return None
    lead = "When you give your answer, write it" if request.tools else "Write your answer"
    if request.output.schema is None:
        return f"{lead} as a JSON object."
    return f"{lead} as JSON that fits this schema:\n{json.dumps(request.output.schema, ensure_ascii=False)}"
