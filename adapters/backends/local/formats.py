"""How each family of models writes reasoning and tool calls. A new family is a new row.

White space in a row is what the family's template writes. A reply may have more or less of it there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from agentspec.adapters.backends.local.notations import (
    JsonArgumentSyntax,
    KeywordArgumentSyntax,
    Notation,
    XmlArgumentSyntax,
    to_json,
)
from agentspec.core.jsontext import Json
from agentspec.core.request import ForkProbePrefix

THINK = "<think>"
END_THINK = "</think>"
NAME = "{name}"
FENCE = "```"


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    """The markers around reasoning."""

    opening: str
    closing: str
    padding: str = ""
    """Follows the opening, and comes before the closing."""
    after: str = ""
    """Comes between the closing and the answer."""

    @property
    def ending(self) -> str:
        return self.padding + self.closing + self.after

    def write(self, reasoning: str) -> str:
        return self.opening + self.padding + reasoning + self.ending


# The first applies unless a template has another's markers.
REASONING_MARKERS = (
    ReasoningMarkers(THINK, END_THINK, padding="\n", after="\n\n"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("<|channel>thought", "<channel|>", padding="\n"),
)


@dataclass(frozen=True, slots=True)
class HarmonyChannelMarkers:
    """The markers of a reply that is a series of messages.

    The header of each message says whether it is reasoning, text or a call.
    """

    start: str
    end: str
    text_headers: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """Describes how one family of models writes tool calls.

    Calls are written as `lead_in`, then a head, the arguments and `tail` for each, then `lead_out`.
    """

    name: str
    template_mark: str
    """Text that identifies this family in a template that writes no past calls."""
    opening: str
    """The marker that announces calls in a reply."""
    lead_in: str
    heads: tuple[str, ...]
    """Each way to write what comes before the arguments. The first is the usual one."""
    tail: str = ""
    lead_out: str = ""
    separator: str | None = None
    """The text between the calls of a list. If None, each call has a `lead_in` and a `lead_out` of its own."""
    gap: str = ""
    """The text between calls that are not in a list."""
    notation: Notation = field(default_factory=JsonArgumentSyntax)
    short_lead_in: str | None = None
    """What is left of `lead_in` when the model forgets the marker."""
    unannounced: bool = False
    """The model writes its calls without the marker, even beside an answer in JSON."""
    thought: ReasoningMarkers = REASONING_MARKERS[0]
    channels: HarmonyChannelMarkers | None = None

    @property
    def whole_objects(self) -> bool:
        """Whether a call is one JSON object that holds its name and its arguments."""
        return self.heads[0].startswith('{"name"')

    @property
    def closing(self) -> str:
        """The marker that ends calls, if there is one."""
        return self.lead_out.lstrip("]\n")

    @property
    def openings(self) -> list[str]:
        if self.short_lead_in:
            return [self.opening, self.short_lead_in]
        return [self.opening]

    @property
    def lead_ins(self) -> list[str]:
        if self.short_lead_in:
            return [self.lead_in, self.short_lead_in]
        return [self.lead_in]

    @property
    def call_start(self) -> str:
        """The text of a call up to the tool's name.

        It ends where tokenizers end a token, so the model sees what it would have written itself.
        """
        return (self.lead_in + self.heads[0].split(NAME)[0]).rstrip(' "=')

    @property
    def markup(self) -> str:
        """All the fixed text that a reply may hold."""
        pieces = [self.opening, self.write([(NAME, {"a": "b"})] * 2), *self.heads, self.thought.write("")]
        if self.channels:
            pieces += self.channels.text_headers
        return "\n".join(pieces)

    def head(self, name: str) -> str:
        if self.whole_objects:
            name = to_json(name)[1:-1]
        return self.heads[0].replace(NAME, name)

    def write(self, calls: Iterable[tuple[str, Json]]) -> str:
        """Return these names and arguments as the model would write them."""
        written = [self.head(name) + self.notation.write(arguments) + self.tail for name, arguments in calls]
        if self.separator is not None:
            return self.lead_in + self.separator.join(written) + self.lead_out
        return self.gap.join(self.lead_in + call + self.lead_out for call in written)


_OBJECT = ('{"name": "{name}", "arguments": ',)
_PYTHON = KeywordArgumentSyntax("=", ", ")
_DEEPSEEK = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"  # noqa: RUF001
_DEEPSEEK_SEP = "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_END = "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DSML = "｜DSML｜"  # noqa: RUF001
_HARMONY_HEADS = tuple(
    f"{recipient}{content_type}<|message|>"
    for channel in ("commentary", "analysis")
    for recipient in (f"<|channel|>{channel} to=functions.{NAME}", f" to=functions.{NAME}<|channel|>{channel}")
    for content_type in (" <|constrain|>json", " json", " code", "")
)

# Where several rows fit a template, the first applies.
FORMATS = (
    ToolCallFormat(
        "function_tags",
        template_mark="<function=",
        opening="<tool_call>",
        lead_in="<tool_call>\n<function=",
        short_lead_in="<function=",
        heads=("{name}>\n",),
        notation=XmlArgumentSyntax("<parameter=", ">", "</parameter>\n", padding="\n"),
        tail="</function>",
        lead_out="\n</tool_call>",
        gap="\n",
    ),
    ToolCallFormat(
        "key_value_tags",
        template_mark="<arg_key>",
        opening="<tool_call>",
        lead_in="<tool_call>",
        heads=("{name}\n",),
        notation=XmlArgumentSyntax("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        gap="\n",
    ),
    ToolCallFormat(
        "mistral_args",
        template_mark="[ARGS]",
        opening="[TOOL_CALLS]",
        lead_in="[TOOL_CALLS]",
        heads=("{name}[ARGS]",),
        thought=REASONING_MARKERS[1],
    ),
    ToolCallFormat("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS][", _OBJECT, "}", "]", separator=", "),
    ToolCallFormat("hermes", "<tool_call>", "<tool_call>", "<tool_call>\n", _OBJECT, "}", "\n</tool_call>", gap="\n"),
    ToolCallFormat(
        "llama3",
        template_mark="ipython",
        opening="<|python_tag|>",
        lead_in="",
        heads=('{"name": "{name}", "parameters": ',),
        tail="}",
        separator="; ",
        unannounced=True,
    ),
    ToolCallFormat(
        "gemma4",
        template_mark="<|tool_call>",
        opening="<|tool_call>",
        lead_in="<|tool_call>call:",
        heads=("{name}{",),
        notation=KeywordArgumentSyntax(":", ",", quote='<|"|>'),
        tail="}",
        lead_out="<tool_call|>",
        thought=REASONING_MARKERS[2],
    ),
    ToolCallFormat(
        "lfm2",
        template_mark="<|tool_call_start|>",
        opening="<|tool_call_start|>",
        lead_in="<|tool_call_start|>[",
        heads=("{name}(",),
        notation=_PYTHON,
        tail=")",
        separator=", ",
        lead_out="]<|tool_call_end|>",
    ),
    ToolCallFormat(
        "olmo3",
        template_mark="<function_calls>",
        opening="<function_calls>",
        lead_in="<function_calls>",
        heads=("{name}(",),
        notation=_PYTHON,
        tail=")",
        separator="\n",
        lead_out="</function_calls>",
    ),
    ToolCallFormat(
        "deepseek_v3",
        template_mark=f"{FENCE}json",
        opening=_DEEPSEEK,
        lead_in=_DEEPSEEK,
        heads=(f"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEP}{NAME}\n{FENCE}json\n",),
        tail=f"\n{FENCE}{_DEEPSEEK_CALL_END}",
        separator="\n",
        lead_out=_DEEPSEEK_END,
    ),
    ToolCallFormat(
        "deepseek_v3_1",
        template_mark=_DEEPSEEK,
        opening=_DEEPSEEK,
        lead_in=_DEEPSEEK,
        heads=(f"{_DEEPSEEK_CALL}{NAME}{_DEEPSEEK_SEP}",),
        tail=_DEEPSEEK_CALL_END,
        separator="",
        lead_out=_DEEPSEEK_END,
    ),
    ToolCallFormat(
        "deepseek_v4",
        template_mark=_DSML,
        opening=f"<{_DSML} calls>",
        lead_in=f"<{_DSML} calls>",
        heads=(f'\n<{_DSML} invoke name="{NAME}">\n',),
        notation=XmlArgumentSyntax(
            f'<{_DSML} parameter name="',
            '" string="true">',
            f"</{_DSML} parameter>\n",
            after_json_key='" string="false">',
        ),
        tail=f"</{_DSML} invoke>",
        separator="",
        lead_out=f"\n</{_DSML} calls>",
    ),
    ToolCallFormat(
        "harmony",
        template_mark="<|channel|>",
        opening="",
        lead_in="",
        heads=_HARMONY_HEADS,
        gap="<|end|><|start|>assistant",
        thought=ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|>", after="<|start|>assistant"),
        channels=HarmonyChannelMarkers(
            "<|start|>assistant",
            "<|end|>",
            (
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>json<|message|>",
                "<|channel|>commentary<|message|>",
            ),
        ),
    ),
    ToolCallFormat(
        "inkling",
        template_mark="<|content_invoke_tool_json|>",
        opening="",
        lead_in="",
        heads=('{name}<|content_invoke_tool_json|>{"name":"{name}","args":',),
        tail="}",
        gap="<|end_message|><|message_model|>",
        thought=ReasoningMarkers("<|content_thinking|>", "<|end_message|>", after="<|message_model|>"),
        channels=HarmonyChannelMarkers("<|message_model|>", "<|end_message|>", ("<|content_text|>",)),
    ),
    ToolCallFormat(
        "muse",
        template_mark="<atem:invoke",
        opening="",
        lead_in="",
        heads=(' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n',),
        notation=XmlArgumentSyntax('<atem:parameter name="', '">', "</atem:parameter>\n"),
        tail="</atem:invoke>\n</atem:function_calls>",
        gap="<|eom|><|start|>assistant",
        thought=ReasoningMarkers(" to=self<|message|>", "<|eom|>", after="<|start|>assistant"),
        channels=HarmonyChannelMarkers("<|start|>assistant", "<|eom|>", (" to=user<|message|>",)),
    ),
    # Also for every template that knows no tools.
    ToolCallFormat(
        "smollm2", "<tool_call>", "<tool_call>", "<tool_call>[", _OBJECT, "}", "]</tool_call>", separator=", "
    ),
)


def format_named(name: str) -> ToolCallFormat:
    return next(row for row in FORMATS if row.name == name)


def before_a_call(probe: ForkProbePrefix, form: ToolCallFormat) -> str:
    """Return what ends the reasoning or the text of a reply in progress."""
    if probe.reasoning and not probe.text:
        return form.thought.ending
    if form.channels:
        return form.gap if probe.text else ""
    return "" if probe.text.endswith("\n") else "\n"
