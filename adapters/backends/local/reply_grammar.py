"""The grammar of a whole reply. Whatever `parser.py` would read as a call, it holds to a tool's schema."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.argument_grammar import arguments_and_tail, json_arguments
from agentspec.adapters.backends.local.enforceable import SPACE
from agentspec.adapters.backends.local.formats import FENCE, ChannelMarkers, ToolCallFormat
from agentspec.adapters.backends.local.schemas import PUNCTUATION, GrammarBuilder, literal, quoted, spaced
from agentspec.core.jsontext import Json

_ANY_SPACE = r"/[\s\x1c-\x1f]*/"
"""What Python's isspace takes, which is what the parser skips."""


@dataclass(frozen=True, slots=True)
class ReplyConstraints:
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


def reply_ways(shape: ReplyConstraints, form: ToolCallFormat) -> list[list[ReplyConstraints]]:
    """The ways of a `Grammar`. One grammar cannot choose between an answer and a call that both begin with a brace."""
    if not (form.unannounced and shape.tools) or shape.answer is None or shape.must_call:
        return [[shape]]
    # The free grammar takes anything that does not read as a faulty call.
    return [[replace(shape, must_call=True)], [replace(shape, tools={}), replace(shape, answer=None)]]


def reply_grammar(shape: ReplyConstraints, form: ToolCallFormat, rules: GrammarBuilder) -> str:
    lines = [PUNCTUATION, "TEXT: /(?s:.*)/", f"SPACE: /{SPACE}/"]
    lines.append(f"thought[lazy]: TEXT {literal(form.thought.closing)}")
    if form.channels:
        lines += _messages(shape, form, form.channels, rules)
    else:
        lines += _plain_reply(shape, form, rules)
    return "\n".join([*lines, *rules.lines, ""])


def _plain_reply(shape: ReplyConstraints, form: ToolCallFormat, rules: GrammarBuilder) -> list[str]:
    lines: list[str] = []
    ways = [] if shape.must_call else ["TEXT" if shape.answer is None else rules.in_order(shape.answer)]
    if shape.tools:
        calls = _object_calls if form.whole_objects else _named_calls
        ways += calls(shape, form, rules, lines)
        lines.append(f"after_calls: {'TEXT | calls' if shape.free else 'SPACE calls?'}")
    lines.append(f"body: {'' if shape.free else 'SPACE '}({' | '.join(ways)})")
    lines.append(f"reasoning: thought body{' | TEXT' if shape.free else ''}")
    opening = literal(form.thought.opening)
    if shape.thinking:
        lines.append("start: reasoning")
    elif shape.free:
        lines += [f"think[lazy]: {_ANY_SPACE} {opening}", "start: body | think reasoning"]
    else:
        lines.append(f"start: body{f' | SPACE {opening} reasoning' if shape.may_think else ''}")
    return lines


def _messages(
    shape: ReplyConstraints, form: ToolCallFormat, channels: ChannelMarkers, rules: GrammarBuilder
) -> list[str]:
    """At most one message of reasoning, and then those of text and calls."""
    start = literal(channels.start)
    end = literal(channels.end)
    headers = rules.terminal(" | ".join(map(spaced, channels.text_headers)))
    ways = []
    if shape.free:
        text = rules.terminal(f"TEXT {end}", lazy=True)
        ways.append(f"{headers} (TEXT | {text} ({start} body)?)")
    elif shape.answer is not None and not shape.must_call:
        ways.append(f"{headers} SPACE {rules.in_order(shape.answer)} {end}?")
    lines = []
    if shape.tools:
        ways.append("calls")
        lines.append(
            f"calls: {_named_call(shape, form, rules)} ({end} ({start} {'body' if shape.free else 'calls'})?)?"
        )
    opening = rules.terminal(spaced(form.thought.opening))
    lines.append(f"body: {' | '.join(ways)}")
    lines.append(f"start: thought {start} body" if shape.thinking else f"start: ({opening} thought {start})? body")
    return lines


def _for_each_tool(
    shape: ReplyConstraints, rules: GrammarBuilder, rule_for: Callable[[Json | None], str]
) -> dict[str, str]:
    by_name = {}
    for name, parameters in shape.tools.items():
        known = len(rules.unenforced)
        by_name[name] = rule_for(parameters)
        rules.unenforced[known:] = [f"in {name}, {problem}" for problem in rules.unenforced[known:]]
    return by_name


def _named_call(shape: ReplyConstraints, form: ToolCallFormat, rules: GrammarBuilder) -> str:
    calls = []
    for name, rest in _for_each_tool(shape, rules, lambda schema: arguments_and_tail(schema, form, rules)).items():
        head = rules.terminal(" | ".join(spaced(head, name) for head in form.heads))
        calls.append(f"{head} {rest}")
    return rules.add(" | ".join(calls))


def _named_calls(shape: ReplyConstraints, form: ToolCallFormat, rules: GrammarBuilder, lines: list[str]) -> list[str]:
    """The ways in which a reply can be calls that have their names in markup. Their rules are added to `lines`."""
    calls = call = _named_call(shape, form, rules)
    if form.separator is not None:
        separator = rules.terminal(spaced(form.separator)) if form.separator.strip() else ""
        calls = f"{call} ({separator} {call})*"
    if shape.free:
        lead_ins = " | ".join(spaced(lead_in, space=_ANY_SPACE) for lead_in in form.lead_ins)
        lead_in = rules.terminal(f"TEXT ({lead_ins})", lazy=True)
    else:
        lead_in = rules.terminal(" | ".join(map(spaced, form.lead_ins)))
    lead_out = rules.terminal(spaced(form.lead_out)) if form.lead_out else ""
    if form.short_lead_in:
        lead_out = "" if shape.free else f"{lead_out}?"
    lines.append(f"calls: {lead_in} {calls} {lead_out} after_calls")
    return ["calls"]


def _object_calls(shape: ReplyConstraints, form: ToolCallFormat, rules: GrammarBuilder, lines: list[str]) -> list[str]:
    """The ways in which a reply can be calls that are JSON objects. Their rules are added to `lines`."""
    arguments = _for_each_tool(shape, rules, lambda schema: json_arguments(schema, rules))
    tails = {name: rules.add(f"COMMA ARGUMENTS COLON {rule} CLOSE_OBJECT") for name, rule in arguments.items()}
    named = " | ".join(f"{quoted(name)} {tail}" for name, tail in tails.items())
    before = "TEXT " if shape.free else ""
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
    if not shape.free:
        return ["calls", '"{" call more_calls SPACE'] if form.unannounced and shape.must_call else ["calls"]
    ways = ["calls"]
    typed = f" {_ANY_SPACE} ".join([quoted("type"), '":"', quoted("function"), '","'])
    closings = " | ".join(literal(closing) for closing in (FENCE, form.closing) if closing)
    ending = rules.terminal(f'SPACE ("]" SPACE)? (({closings}) SPACE)?')
    for name, tail in tails.items():
        pieces = [f"/({FENCE}(json)?)?/", r"/\[?/", '"{"', f"({typed})?", quoted("name"), '":"', quoted(name)]
        start = rules.terminal(" ".join(f"{_ANY_SPACE} {piece}" for piece in pieces), lazy=True)
        ways.append(f"{start} {tail} more_calls {ending}")
    return ways
