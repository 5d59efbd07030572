"""Builds the grammar of a whole reply. Whatever `parser.py` would read as a call, it holds to a tool's schema."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.argument_grammar import arguments_and_tail, json_arguments
from agentspec.adapters.backends.local.enforceable import SPACE
from agentspec.adapters.backends.local.formats import FENCE, HarmonyChannelMarkers, ToolCallFormat
from agentspec.adapters.backends.local.schemas import PUNCTUATION, GrammarBuilder, literal, quoted, spaced
from agentspec.core.jsontext import Json

_ANY_SPACE = r"/[\s\x1c-\x1f]*/"
"""What Python's isspace takes, which is what the parser skips."""


@dataclass(frozen=True, slots=True)
class ReplyConstraints:
    """Describes the calls, the answer and the reasoning that a reply may hold."""

    tools: dict[str, Json | None]
    """The parameters of each tool that may be called."""
    answer: Json | None = None
    """The schema of a reply that is not a call. None leaves it free."""
    must_call: bool = False
    may_think: bool = False
    thinking: bool = False
    """The prompt has opened the reasoning."""

    @property
    def free(self) -> bool:
        return self.answer is None and not self.must_call


def reply_ways(constraints: ReplyConstraints, form: ToolCallFormat) -> list[list[ReplyConstraints]]:
    """Return the `ways` of a `Grammar`: alternatives, each of which is a list of constraints that must all hold.

    One grammar cannot choose between an answer and a call that both begin with a brace.
    """
    if not (form.unannounced and constraints.tools) or constraints.answer is None or constraints.must_call:
        return [[constraints]]
    # The free grammar takes anything that does not read as a faulty call.
    return [[replace(constraints, must_call=True)], [replace(constraints, tools={}), replace(constraints, answer=None)]]


def reply_grammar(constraints: ReplyConstraints, form: ToolCallFormat, builder: GrammarBuilder) -> str:
    lines = [PUNCTUATION, "TEXT: /(?s:.*)/", f"SPACE: /{SPACE}/"]
    lines.append(f"thought[lazy]: TEXT {literal(form.thought.closing)}")
    if form.channels:
        lines += _messages(constraints, form, form.channels, builder)
    else:
        lines += _plain_reply(constraints, form, builder)
    return "\n".join([*lines, *builder.lines, ""])


def _plain_reply(constraints: ReplyConstraints, form: ToolCallFormat, builder: GrammarBuilder) -> list[str]:
    lines: list[str] = []
    alternatives = []
    if constraints.free:
        alternatives.append("TEXT")
    elif constraints.answer is not None and not constraints.must_call:
        alternatives.append(builder.in_order(constraints.answer))
    if constraints.tools:
        calls = _object_calls if form.whole_objects else _named_calls
        alternatives += calls(constraints, form, builder, lines)
        after_calls = "TEXT | calls" if constraints.free else "SPACE calls?"
        lines.append(f"after_calls: {after_calls}")
    body = " | ".join(alternatives)
    if constraints.free:
        lines += [f"body: ({body})", "reasoning: thought body | TEXT"]
    else:
        lines += [f"body: SPACE ({body})", "reasoning: thought body"]
    opening = literal(form.thought.opening)
    if constraints.thinking:
        lines.append("start: reasoning")
    elif constraints.free:
        lines += [f"think[lazy]: {_ANY_SPACE} {opening}", "start: body | think reasoning"]
    elif constraints.may_think:
        lines.append(f"start: body | SPACE {opening} reasoning")
    else:
        lines.append("start: body")
    return lines


def _messages(
    constraints: ReplyConstraints, form: ToolCallFormat, channels: HarmonyChannelMarkers, builder: GrammarBuilder
) -> list[str]:
    """Return the rules for a reply in channels: at most one message of reasoning, then those of text and calls."""
    start = literal(channels.start)
    end = literal(channels.end)
    headers = builder.terminal(" | ".join(map(spaced, channels.text_headers)))
    alternatives = []
    if constraints.free:
        text = builder.terminal(f"TEXT {end}", lazy=True)
        alternatives.append(f"{headers} (TEXT | {text} ({start} body)?)")
    elif constraints.answer is not None and not constraints.must_call:
        alternatives.append(f"{headers} SPACE {builder.in_order(constraints.answer)} {end}?")
    lines = []
    if constraints.tools:
        alternatives.append("calls")
        call = _named_call(constraints, form, builder)
        next_message = "body" if constraints.free else "calls"
        lines.append(f"calls: {call} ({end} ({start} {next_message})?)?")
    opening = builder.terminal(spaced(form.thought.opening))
    lines.append(f"body: {' | '.join(alternatives)}")
    if constraints.thinking:
        lines.append(f"start: thought {start} body")
    else:
        lines.append(f"start: ({opening} thought {start})? body")
    return lines


def _for_each_tool(
    constraints: ReplyConstraints, builder: GrammarBuilder, rule_for: Callable[[Json | None], str]
) -> dict[str, str]:
    by_name = {}
    for name, parameters in constraints.tools.items():
        known = len(builder.unenforced)
        by_name[name] = rule_for(parameters)
        builder.unenforced[known:] = [f"in {name}, {problem}" for problem in builder.unenforced[known:]]
    return by_name


def _named_call(constraints: ReplyConstraints, form: ToolCallFormat, builder: GrammarBuilder) -> str:
    calls = []
    arguments = _for_each_tool(constraints, builder, lambda schema: arguments_and_tail(schema, form, builder))
    for name, rest in arguments.items():
        head = builder.terminal(" | ".join(spaced(head, name) for head in form.heads))
        calls.append(f"{head} {rest}")
    return builder.add(" | ".join(calls))


def _named_calls(
    constraints: ReplyConstraints, form: ToolCallFormat, builder: GrammarBuilder, lines: list[str]
) -> list[str]:
    """Return the alternatives for a reply of calls that have their names in markup. Add their rules to `lines`."""
    call = _named_call(constraints, form, builder)
    calls = call
    if form.separator is not None:
        separator = builder.terminal(spaced(form.separator)) if form.separator.strip() else ""
        calls = f"{call} ({separator} {call})*"
    if constraints.free:
        lead_ins = " | ".join(spaced(lead_in, space=_ANY_SPACE) for lead_in in form.lead_ins)
        lead_in = builder.terminal(f"TEXT ({lead_ins})", lazy=True)
    else:
        lead_in = builder.terminal(" | ".join(map(spaced, form.lead_ins)))
    lead_out = builder.terminal(spaced(form.lead_out)) if form.lead_out else ""
    if form.short_lead_in:
        lead_out = "" if constraints.free else f"{lead_out}?"
    lines.append(f"calls: {lead_in} {calls} {lead_out} after_calls")
    return ["calls"]


def _object_calls(
    constraints: ReplyConstraints, form: ToolCallFormat, builder: GrammarBuilder, lines: list[str]
) -> list[str]:
    """Return the alternatives for a reply of calls that are JSON objects. Add their rules to `lines`."""
    arguments = _for_each_tool(constraints, builder, lambda schema: json_arguments(schema, builder))
    tails = {name: builder.add(f"COMMA ARGUMENTS COLON {rule} CLOSE_OBJECT") for name, rule in arguments.items()}
    named = " | ".join(f"{quoted(name)} {tail}" for name, tail in tails.items())
    before = "TEXT " if constraints.free else ""
    after = f"SPACE {literal(form.closing)} after_calls" if form.closing else "SPACE"
    lines += [
        f"ARGUMENTS: {quoted('arguments')} | {quoted('parameters')}",
        f"call: SPACE ({quoted('type')} COLON {quoted('function')} COMMA)? {quoted('name')} COLON ({named})",
        # Lazy: the text ends at the first brace of a call.
        f'list_start[lazy]: {before}{literal(form.opening)} {_ANY_SPACE} "[" {_ANY_SPACE} "{{"',
        f'bare_start[lazy]: {before}{literal(form.opening)} {_ANY_SPACE} "{{"',
        f'more_calls: (/{SPACE}[,;]{SPACE}/ "{{" call)*',
        f'calls: list_start call (COMMA "{{" call)* CLOSE_ARRAY {after} | bare_start call more_calls {after}',
    ]
    if not constraints.free:
        if form.unannounced and constraints.must_call:
            return ["calls", '"{" call more_calls SPACE']
        return ["calls"]
    alternatives = ["calls"]
    typed = f" {_ANY_SPACE} ".join([quoted("type"), '":"', quoted("function"), '","'])
    closings = " | ".join(literal(closing) for closing in (FENCE, form.closing) if closing)
    ending = builder.terminal(f'SPACE ("]" SPACE)? (({closings}) SPACE)?')
    for name, tail in tails.items():
        pieces = [f"/({FENCE}(json)?)?/", r"/\[?/", '"{"', f"({typed})?", quoted("name"), '":"', quoted(name)]
        start = builder.terminal(" ".join(f"{_ANY_SPACE} {piece}" for piece in pieces), lazy=True)
        alternatives.append(f"{start} {tail} more_calls {ending}")
    return alternatives
