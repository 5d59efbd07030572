import json

import pytest

from agentspec.core.messages import Message, Text, ToolCall, ToolResult
from agentspec.core.request import Request, Tool
from agentspec.policies.prefetch.patterns import ToolCallPatternLearner

TOOLS = (Tool("get", None, {"properties": {"order": {"enum": ["newest", "oldest"]}}}),)


class Record:
    def __init__(self):
        self.value = {}

    def edit(self, edit):
        edit(self.value)


@pytest.fixture
def patterns():
    return ToolCallPatternLearner(Record())


def turn(patterns, history, *made, caller=""):
    """The guesses for a turn, which then makes these calls."""
    forecast = patterns.forecast(Request("m", tuple(history), caller, tools=TOOLS), ["get"])
    guesses = dict.fromkeys(call.arguments for call in patterns.likely_calls(forecast))
    patterns.learn(forecast, [ToolCall("id", "get", json.dumps(arguments)) for arguments in made])
    return list(map(json.loads, guesses))


def user(text):
    return [Message("user", (Text(text),))]


def step(name, arguments, result):
    call = ToolCall(f"{name}{arguments}", name, json.dumps(arguments))
    return [Message("assistant", (call,)), Message("tool", (ToolResult(call.id, (Text(result),)),))]


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("My user id is {}, thanks.", "ana_ruiz_12", "bo_li_9921"),
        ("Ticket #{} please", 4471, 912),
        ("What is the weather in {} today?", "Paris", "São Paulo"),
        ('Search for "{}" and stop.', "red shoes", "a b c"),
        ("Summarise {}.", "https://a.example/x?y=1", "http://b.example/"),
        ("Open {} now", "src/app.py", "README.md"),
        ("注文{}を見て", "AB12CD", "ZZ99XY"),
        ("{}", "who won?", "how far is it"),
    ],
)
def test_a_value_in_the_users_words(patterns, template, first, second):
    assert turn(patterns, user(template.format(first)), {"x": first}) == []
    assert turn(patterns, user(template.format(second)))[0] == {"x": second}


@pytest.mark.parametrize("write", [json.dumps, str])
def test_the_next_item_of_a_list(patterns, write):
    for owner in "ab":
        history, guessed = (
            user("Go.") + step("list", {}, write({"items": [{"key": f"{owner}{n}"} for n in range(3)]})),
            [],
        )
        for key in (f"{owner}{n}" for n in range(3)):
            guessed += turn(patterns, history, {"x": key})[:1]
            history += step("get", {"x": key}, "fine")
    assert guessed == [{"x": "b0"}, {"x": "b1"}, {"x": "b2"}]


def test_a_batch_and_the_fields_of_one_record(patterns):
    def legs(*places):
        found = [{"from": place, "to": place.upper()} for place in places]
        return user("Go.") + step("list", {}, json.dumps(found)), *({"a": one["from"], "b": one["to"]} for one in found)

    turn(patterns, *legs("x", "y"))
    history, *wanted = legs("p", "q")
    assert turn(patterns, history) == wanted


def test_a_path_in_greps_output_with_constants(patterns):
    constants = {"limit": 20, "order": "newest"}
    turn(patterns, user("Go.") + step("grep", {}, "src/a.py:12:x = 1"), {"path": "src/a.py"} | constants)
    assert turn(patterns, user("Go.") + step("grep", {}, "lib/b.go:3:y")) == [{"path": "lib/b.go"} | constants]


def test_a_value_from_nowhere_stays_with_its_caller_and_out_of_the_store(patterns):
    for _ in range(2):
        turn(patterns, user("Go."), {"x": "my secret"}, caller="ana")
    assert turn(patterns, user("Go."), caller="bo") == []
    assert turn(patterns, user("Go."), caller="ana") == [{"x": "my secret"}]
    assert "secret" not in json.dumps(patterns._record.value)


def test_a_pattern_that_stops_being_right_stops_guessing_and_can_come_back(patterns):
    turn(patterns, user("Find A-1."), {"x": "A-1"})
    assert [bool(turn(patterns, user("Find A-2."))) for _ in range(5)] == [True, True, False, False, False]
    assert [bool(turn(patterns, user("Find A-3."), {"x": "A-3"})) for _ in range(4)][-1]


def test_the_record_is_bounded(patterns):
    for number in range(200):
        turn(patterns, user("Find A-1."), {f"argument{number}": "A-1"})
    assert len(patterns._record.value["get"]) == 24
