"""The grammar of a whole reply. Whatever `parser.py` would read as a call, it holds to a tool's schema."""

from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.enforceable import SPACE
from agentspec.adapters.backends.local.formats import END_THINK, THINK, ToolFormat
from agentspec.adapters.backends.local.schemas import PUNCTUATION, Rules, literal, quoted
from agentspec.core.jsontext import Json

_ANY_SPACE = r"/[\s\x1c-\x1f]*/"
"""What Python's isspace takes, which is what the parser skips."""


@dataclass(frozen=True, slots=True)
class ReplyShape:
    tools: dict[str, Json | None]
    """The parameters of each tool that may be called."""
    answer: Json | None = None
    """The schema of a reply that is not a call. None leaves it free."""
    must_call: bool = False
    may_think: bool = False
    thinking: bool = False
    """The prompt has opened the reasoning."""


def reply_ways(shape: ReplyShape, form: ToolFormat) -> list[list[ReplyShape]]:
    """The ways of a `Grammar`. One grammar cannot choose between an answer and a call that both begin with a brace."""
    if not (form.unannounced and shape.tools) or shape.answer is None or shape.must_call:
        return [[shape]]
    # The free grammar takes anything that does not read as a faulty call.
    return [[replace(shape, must_call=True)], [replace(shape, tools={}), replace(shape, answer=None)]]


def reply_grammar(shape: ReplyShape, form: ToolFormat, rules: Rules) -> str:
    free = shape.answer is None
    lines = [PUNCTUATION, "TEXT: /(?s:.*)/", f"SPACE: /{SPACE}/", f"thought[lazy]: TEXT {literal(END_THINK)}"]
    ways = [] if shape.must_call else ["TEXT" if shape.answer is None else rules.in_order(shape.answer)]
    if shape.tools:
        ways += _calls(shape, form, rules, lines)
    lines.append(f"body: {'' if free else 'SPACE '}({' | '.join(ways)})")
    lines.append(f"reasoning: thought body{' | TEXT' if free else ''}")
    if shape.thinking:
        lines.append("start: reasoning")
    elif free:
        lines += [f"think[lazy]: {_ANY_SPACE} {literal(THINK)}", "start: body | think reasoning"]
    else:
        lines.append(f"start: body{f' | SPACE {literal(THINK)} reasoning' if shape.may_think else ''}")
    return "\n".join([*lines, *rules.lines, ""])


def _takes_nothing(schema: Json) -> bool:
    return schema.get("properties") == {} and not any(map(schema.get, ("required", "anyOf", "oneOf", "allOf", "$ref")))


def _calls(shape: ReplyShape, form: ToolFormat, rules: Rules, lines: list[str]) -> list[str]:
    """The ways in which a reply can be calls. Their rules are added to `lines`."""
    tails = {}
    for name, parameters in shape.tools.items():
        schema: Json = {"type": "object"} | (parameters or {"properties": {}})
        known = len(rules.unenforced)
        arguments = rules.any_order(({"additionalProperties": False} if _takes_nothing(schema) else {}) | schema)
        rules.unenforced[known:] = [f"in {name}, {problem}" for problem in rules.unenforced[known:]]
        tails[name] = rules.add(f"COMMA ARGUMENTS COLON {arguments} CLOSE_OBJECT")
    named = " | ".join(f"{quoted(name)} {tail}" for name, tail in tails.items())
    free = shape.answer is None and not shape.must_call
    before = "TEXT " if free else ""
    after = f"SPACE {literal(form.closing)} after_calls" if form.closing else "SPACE"
    lines += [
        f"ARGUMENTS: {quoted('arguments')} | {quoted('parameters')}",
        f"call: SPACE ({quoted('type')} COLON {quoted('function')} COMMA)? {quoted('name')} COLON ({named})",
        # Lazy: the text ends at the first brace of a call.
        f'list_start[lazy]: {before}{literal(form.opening)} {_ANY_SPACE} "[" {_ANY_SPACE} "{{"',
        f'bare_start[lazy]: {before}{literal(form.opening)} {_ANY_SPACE} "{{"',
        f'more_calls: (/{SPACE}[,;]{SPACE}/ "{{" call)*',
        f'calls: list_start call (COMMA "{{" call)* CLOSE_ARRAY {after} | bare_start call more_calls {after}',
        f"after_calls: {'TEXT | calls' if free else 'SPACE calls?'}",
    ]
    if not form.unannounced:
        return ["calls"]
    if shape.must_call:
        return ["calls", '"{" call more_calls SPACE']
    ways, typed = ["calls"], f" {_ANY_SPACE} ".join([quoted("type"), '":"', quoted("function"), '","'])
    for index, (name, tail) in enumerate(tails.items()):
        pieces = [r"/\[?/", '"{"', f"({typed})?", quoted("name"), '":"', quoted(name)]
        lines.append(f"unannounced_{index}[lazy]: {_ANY_SPACE} {f' {_ANY_SPACE} '.join(pieces)}")
        ways.append(f"unannounced_{index} {tail} more_calls (CLOSE_ARRAY | SPACE)")
    return ways
