"""Turns a request into the tokens that a model continues."""

import logging
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.clock import TemplateDateProvider
from agentspec.adapters.backends.local.formats import ToolCallFormat, before_a_call, format_named
from agentspec.adapters.backends.local.probing import FALLBACK, TemplateInspector
from agentspec.adapters.backends.local.renderer import TemplateRenderer
from agentspec.adapters.backends.local.template import ChatTemplate, TemplateRenderError, shared_start
from agentspec.adapters.backends.local.tokenizer import check_round_trip, read_tokenizer, template_sources
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.adapters.wire.thinking import wants_thinking
from agentspec.core.errors import SetupError
from agentspec.core.messages import Message, ToolCall, joined_text
from agentspec.core.request import ForkProbePrefix, Request, Tool
from agentspec.engine.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """The tokens of a prompt, and the state in which they leave the reply."""

    tokens: list[int]
    begun: str = ""
    """The start of the reply, with which the tokens end: a prefill, or the first words of a required call."""
    thinking: bool = False
    """The template has opened the reasoning."""
    must_call: bool = False
    budget: int | None = None
    """The most tokens of reasoning."""


class PromptBuilder:
    """Builds one model's prompts, from its tokenizer, its chat template and its format of tool calls."""

    def __init__(self, checkpoint: Checkpoint, tool_format: str | None = None) -> None:
        tokenizer = read_tokenizer(checkpoint)
        sources = template_sources(checkpoint, tokenizer)
        try:
            inspectors = {
                source: TemplateInspector(ChatTemplate(source, tokenizer.special_tokens_map)) for source in sources
            }
        except TemplateRenderError as error:
            raise SetupError(f"{checkpoint.name} has a chat template that fails on a plain chat: {error}") from error
        for_tools = inspectors[sources[1]]
        if tool_format:
            form = format_named(tool_format)
        else:
            form = _format_of(checkpoint.name, for_tools, tokenizer.get_vocab())
        self.form = for_tools.with_reasoning_markers(form)
        thought = self.form.thought
        self.can_think = any(thought.opening in source or thought.closing in source for source in sources)

        samples = "\n".join(inspector.sample() for inspector in inspectors.values())
        self.vocabulary = Vocabulary(checkpoint.name, tokenizer.backend_tokenizer, self.form.markup, samples)
        check_round_trip(checkpoint.name, self.vocabulary)
        stated = (
            checkpoint.generation.get("eos_token_id"),
            getattr(checkpoint.config, "eos_token_id", None),
            tokenizer.eos_token_id,
        )
        self.end_tokens: set[int] = set()
        for setting in stated:
            tokens = setting if isinstance(setting, list) else [setting]
            self.end_tokens.update(token for token in tokens if token is not None)
        # Many configs name only the end of a document, and a model that is not stopped writes the user's turn too.
        for text in for_tools.after_replies():
            self.end_tokens.update(self.vocabulary.role_markers_in(text)[:1])
        if not self.end_tokens:
            raise SetupError(f"{checkpoint.name} has no token that ends a reply. Set eos_token_id in its config.json.")

        renderers = {
            source: TemplateRenderer(inspector, self.form, self.vocabulary) for source, inspector in inspectors.items()
        }
        self._without_tools = renderers[sources[0]]
        self._with_tools = renderers[sources[1]]
        self._clock = TemplateDateProvider()

    def prompt(self, request: Request) -> TokenizedPrompt:
        prefill = _prefill(request)
        if prefill:
            return self._continued(replace(request, messages=request.messages[:-1]), prefill)
        text = self.render(request)
        wanted = wants_thinking(request)
        must_call = request.tool_choice.mode == "required"
        if must_call and not (wanted and self.can_think):
            begun = self._forced_call(request)
            return TokenizedPrompt(self.vocabulary.encode(self._past_reasoning(text) + begun), begun, must_call=True)
        if wanted is False and self._is_thinking(text):
            text += self.form.thought.ending
        budget = self._budget(request, text)
        return TokenizedPrompt(self.vocabulary.encode(text), "", self._is_thinking(text), must_call, budget)

    def forked(self, request: Request, probe: ForkProbePrefix, so_far: list[int]) -> TokenizedPrompt:
        """Return the prompt for a fork's probe. `so_far` has the tokens of a prompt and of its reply in progress."""
        bridge = before_a_call(probe, self.form)
        if self._is_thinking(self.vocabulary.decode(so_far[-16:])):
            bridge = self.form.thought.ending
        begun = self.form.call_start
        tokens = so_far + self.vocabulary.encode_within(bridge) + self.vocabulary.encode_within(begun)
        return TokenizedPrompt(tokens, begun, must_call=True)

    def with_reply(self, request: Request, reply: Message) -> tuple[list[int], list[int]]:
        """Return the tokens of a prompt, and those by which the model would give this reply at once and stop."""
        unthinking = replace(request, reasoning_effort="none")
        prompt = self.render(unthinking)
        whole = self.render(unthinking, reply)
        shared = shared_start(prompt, whole)
        written = self.vocabulary.encode(whole[len(shared) :])
        end = next((at for at, token in enumerate(written, 1) if token in self.end_tokens), len(written))
        if shared == prompt and self._is_past_reasoning(prompt):
            # Some templates say at the top whether to think. The request's own prompt is the one that is cached.
            shared = self._past_reasoning(self.render(request))
        return self.vocabulary.encode(shared), written[:end]

    def render(self, request: Request, reply: Message | None = None) -> str:
        opening = next((joined_text(message.parts) for message in request.messages if message.role == "user"), "")
        day = self._clock.day_of(hash((request.caller, opening)))
        renderer = self._with_tools if request.tools else self._without_tools
        return renderer.render(request, day, reply)

    def banned(self, request: Request) -> tuple[list[int], list[int]]:
        """Return the tokens that would begin a forbidden call: as a reply's first, and anywhere."""
        if request.tool_choice.mode != "none" or not request.tools or request.output or self.form.channels:
            return [], []
        opening = self.vocabulary.encode_within(self.form.opening)
        first = self.vocabulary.encode(self.form.call_start)[:1]
        if self.can_think and first == self.vocabulary.encode(self.form.thought.opening)[:1]:
            first = []
        anywhere = opening if len(opening) == 1 else []
        return first, anywhere

    def _continued(self, request: Request, prefill: Message) -> TokenizedPrompt:
        """Return the prompt for a reply whose start the client has written."""
        thought = self.form.thought
        text = self.render(request)
        begun = joined_text(prefill.parts)
        if begun.startswith(thought.opening):
            if self._is_thinking(text):
                text = text[: text.rindex(thought.opening)]
        elif self._is_thinking(text) or wants_thinking(request) is not False:
            text = self._past_reasoning(text)
        header = self.form.channels.text_headers[0] if self.form.channels else ""
        tokens = self.vocabulary.encode(text + header + self.vocabulary.as_plain_text(begun, keep_markup=True))
        must_call = request.tool_choice.mode == "required"
        return TokenizedPrompt(tokens, header + begun, must_call=must_call, budget=request.reasoning_budget or None)

    def _budget(self, request: Request, text: str) -> int | None:
        if self._is_past_reasoning(text) and not self.form.channels:
            return None
        if wants_thinking(request) is not False:
            return request.reasoning_budget or None
        # The template has no way to say so. If the model begins to think, it is stopped at once.
        if self.can_think or self.vocabulary.has_token(self.form.thought.opening):
            return 0
        return None

    def _is_thinking(self, text: str) -> bool:
        return text.rstrip().endswith(self.form.thought.opening)

    def _is_past_reasoning(self, text: str) -> bool:
        return text.rstrip().endswith(self.form.thought.closing)

    def _past_reasoning(self, text: str) -> str:
        """Return a prompt after which the model answers at once."""
        thought = self.form.thought
        if self._is_thinking(text):
            return text + thought.ending
        if self.can_think and not self._is_past_reasoning(text) and not self.form.channels:
            return text + thought.write("")
        return text

    def _forced_call(self, request: Request) -> str:
        """Return the start of a required call, as far as it is fixed."""
        if not self.form.whole_objects:
            # A token may span this markup and the name, so the model writes them itself, under the grammar.
            return self.form.opening or self.form.call_start
        names = [tool.name for tool in request.tools if isinstance(tool, Tool)]
        if request.tool_choice.name:
            names = [request.tool_choice.name]
        if len(names) != 1:
            return self.form.call_start
        return (self.form.lead_in + self.form.head(names[0])).rstrip()


def _format_of(name: str, inspector: TemplateInspector, tokens: dict[str, int]) -> ToolCallFormat:
    form = inspector.call_format(tokens.__contains__)
    if form is None and inspector.shows_tools:
        log.warning("%s writes tool calls in a format that is not known, so it is asked for JSON calls.", name)
    return form or FALLBACK


def _prefill(request: Request) -> Message | None:
    """Return the last message, if the model is to continue it."""
    if "prefill" not in request.untranslatable or request.postscript or len(request.messages) < 2:
        return None
    last = request.messages[-1]
    if last.role != "assistant" or any(isinstance(part, ToolCall) for part in last.parts):
        return None
    return last
