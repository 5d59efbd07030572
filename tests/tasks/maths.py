"""Word problems with a calculator. The last number of the answer is scored, as is usual for GSM8K."""

import ast
import math
import operator
from dataclasses import dataclass
from pathlib import Path

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.bench.lines import evenly_spaced, read_lines
from agentspec.core.errors import InvalidRequestError
from tests.tasks.task import Tools, numbers_in

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (2 + 3) * 4."""
    try:
        value = _value_of(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        return "Error: that is not an arithmetic expression."
    except (ArithmeticError, ValueError) as error:
        return f"Error: {error}."
    # SmolLM3's template shows a result as the user's words, where the model takes a bare number for a remark.
    return f"The calculator's result is {value:.12g}."


def _value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value_of(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value_of(left), _value_of(right))
    raise ValueError("only numbers, brackets and + - * / // % ** are allowed")


@dataclass(frozen=True)
class MathsTask:
    id: str
    question: str
    expected: float

    kind = "maths"
    system = "Solve the problem. Use the calculator for arithmetic. Be brief, and end with the final number."
    final_tool = None

    def set_up(self, folder: Path) -> Tools:
        return {"calculate": calculate}

    def is_solved(self, answer: str, folder: Path) -> bool:
        return numbers_in(answer)[-1:] == [self.expected]


def maths_tasks(path: Path, count: int) -> list[MathsTask]:
    """Takes evenly spaced problems from a file whose lines have a `prompt` and an `answer`."""
    numbered = list(enumerate(read_lines(path, _read_problem), 1))
    return [MathsTask(f"maths {number}", *problem) for number, problem in evenly_spaced(numbered, count)]


def _read_problem(line: JsonFieldReader) -> tuple[str, float]:
    numbers = numbers_in(line.text("answer"))
    if len(numbers) != 1:
        raise InvalidRequestError("answer must be one number.")
    return line.text("prompt"), numbers[0]
