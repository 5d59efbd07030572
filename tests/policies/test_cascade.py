import threading

import httpx
import pytest

from agentspec.config import CascadeSettings
from agentspec.core.messages import Image, Message, Text
from agentspec.policies.cascade.router import CascadeRouter
from tests.gateway.conftest import each_client, each_mode, each_upstream
from tests.policies.conftest import calling, post, reject, said
from tests.support.agents import AGENTS, SCHEMA
from tests.support.providers import Say

HARD = "Explain why the build fails."
WRAPPED = f"<system-reminder>\n{'Explain, refactor and debug. ' * 200}</system-reminder>"
PAST_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
TIDY_UP = [{"role": "user", "content": "Tidy the notes up."}]
CAT = [{"type": "function", "function": {"name": "cat", "parameters": SCHEMA}}]


@each_client
@each_upstream
@each_mode
def test_each_path(start, models, client, kind, stream):
    proxy = start("cascade", weak=kind, strong=kind, skip=True, strong_words=["contract"])

    def ask(text):
        agent = AGENTS[client](proxy, stream, tools=())
        agent.history = [{"role": "user", "content": text}]
        return agent.ask("agent").text, models.take()

    assert ask("Name a colour.") == ("A draft.", ["weak"])
    assert ask(HARD) == ("A draft.", ["weak", "judge"])
    assert ask("Read this contract.") == ("Its own answer.", ["strong"])
    models.judge = reject("A better one.")
    assert ask(HARD) == ("A better one.", ["weak", "judge"])


def test_each_reply_names_its_path(start, models):
    proxy = start("cascade", skip=True, strong_chars=100)
    assert [said(post(proxy, text))[0] for text in ("Name a colour.", HARD, "x" * 101)] == [
        "skipped",
        "accepted",
        "strong",
    ]
    models.judge = reject("Better.")
    assert said(post(proxy, HARD)) == ("enhanced", "Better.")


def test_nothing_is_skipped_unless_the_user_turns_it_on(start, models):
    assert said(post(start("cascade"))) == ("accepted", "A draft.")


def test_enhanced_streams_as_it_is_written(start, models):
    seen = threading.Event()

    def judge(call, code):
        events = Say(f"NO-{code}\nBetter, and then the rest.").events("chat")
        call.begin_stream()
        call.send(*events[:7])
        call.send(*(events[7:] if seen.wait(30) else []), b"")

    models.judge, received = judge, ""
    body = {"model": "agent", "stream": True, "messages": [{"role": "user", "content": HARD}]}
    with httpx.stream("POST", f"{start('cascade').url}/v1/chat/completions", json=body, timeout=60) as response:
        for text in response.iter_text():
            if "Be" in (received := received + text):
                seen.set()
    assert "[DONE]" in received
    assert "NO-" not in received


@pytest.mark.parametrize(
    ("draft", "path"),
    [
        (Say('{"p": "a"}'), "skipped"),
        (Say('{"p": 1}'), "strong"),
        (Say('```json\n{"p": "a"}\n```'), "strong"),
        (Say('{"p": "a"}', ending="limit"), "strong"),
        (Say('{"p": "a"}', ending="filter"), "strong"),
        (Say(reasoning="Only thoughts."), "strong"),
    ],
)
def test_a_flawed_draft_is_not_used_even_when_skipping(start, models, draft, path):
    models.weak = draft
    output = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
    assert said(post(start("cascade", skip=True), response_format=output))[0] == path


def test_a_schemas_url_is_not_fetched(start, models):
    models.weak, schema = Say("{}"), {"$ref": f"{models.server.url}/schema"}
    connections, accept = [], models.server.verify_request
    models.server.verify_request = lambda *given: connections.append(given) or accept(*given)
    output = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    assert said(post(start("cascade", skip=True), response_format=output))[0] == "strong"
    assert len(connections) == 2  # the two models


@pytest.mark.parametrize("asking", [{"logprobs": True}, {"n": 2}, {"response_format": {"type": "json_object"}}])
def test_what_only_the_strong_model_can_give_goes_to_it(start, models, asking):
    assert (said(post(start("cascade"), **asking))[0], models.asked) == ("strong", ["strong"])


def test_turns_with_tools_go_to_tool_turns(start, models):
    models.weak = calling(("cat", {"p": "a"}))
    assert said(post(start("cascade", skip=True), tools=CAT))[0] == "strong"
    steps = {"kind": "review", "weak": "weak", "strong": "strong", "read_only": ["c*"]}
    assert said(post(start("cascade", tool_turns="steps", more={"steps": steps}), tools=CAT))[0] == "read"


def test_a_policy_can_be_the_strong_side_of_another(start, models):
    outer = {"kind": "cascade", "weak": "weak", "strong": "agent"}
    models.judge = reject("Better.")
    assert said(post(start(more={"outer": outer}), model="outer")) == ("enhanced", "Better.")
    assert models.asked == ["weak", "judge"]


def user(*parts):
    return Message("user", tuple(Text(part) if isinstance(part, str) else part for part in parts))


REPLY = Message("assistant", (Text("Shall I?"),))


@pytest.mark.parametrize(
    ("messages", "lane"),
    [
        ([Message("system", (Text(HARD * 500),)), user("What is the capital of Peru?")], "skip"),
        ([user(WRAPPED, "What is the capital of Peru?"), Message("system", (Text(HARD),))], "skip"),
        ([user(f"{WRAPPED}\nWhat is the capital of Peru?\n{WRAPPED}")], "skip"),
        (
            [user("# AGENTS.md instructions for /fix\n<INSTRUCTIONS>Debug.</INSTRUCTIONS>"), user("Name a colour.")],
            "skip",
        ),
        ([user('<mine id="1">Explain.</mine> Name a colour.')], "skip"),
        ([user(WRAPPED, HARD)], "verify"),
        ([user(WRAPPED)], "verify"),
        ([user(f"<system-reminder>{HARD}")], "verify"),
        ([user(f"<task>{HARD}</task>")], "verify"),
        ([user("word " * 301)], "verify"),
        ([user("What is this?", Image("data:"))], "verify"),
        ([user("What is ```x``` here?")], "verify"),
        ([user("What is a prefix in English?")], "skip"),
        ([user(HARD), REPLY, user("Yes, go ahead.")], "verify"),
        ([user(HARD), REPLY, user("What is the capital of Peru?")], "skip"),
        ([user("Is C++ fast?")], "strong"),
    ],
)
def test_the_router_judges_what_the_user_asked(messages, lane):
    settings = CascadeSettings(weak="w", strong="s", skip=True, strong_words=["c++"], boilerplate=["mine"])
    assert CascadeRouter(settings).route(messages) == lane


@pytest.mark.parametrize(
    "draft",
    [
        "I should look.\nAction: delete customer 7",
        '{"name": "delete", "id": 7}',
        "```bash\nrm notes\n```",
        "<delete>7</delete>",
        "delete(7)",
        "Delete[7]",
        "delete_customer 7",
        "DELETE 7",
        "I should look. Action: remove 7",
        '["deleteCustomer", 7]',
        "rm -rf build",
        "Acción: borrar 7",
    ],
)
def test_a_draft_that_may_be_an_action_is_never_skipped(start, models, draft):
    models.weak, models.judge = Say(draft), reject("No.")
    assert said(post(start("cascade", skip=True))) == ("enhanced", "No.")


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["\nResult"]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": "nextAction"}}}},
        {"messages": [PAST_CALL, {"role": "tool", "tool_call_id": "a", "content": "1"}, *TIDY_UP]},
        {
            "messages": [
                {"role": "system", "content": "Reply with one command."},
                {"role": "user", "content": "Tidy up."},
            ]
        },
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": "next_action"}}}},
    ],
)
def test_an_agents_request_is_never_skipped(start, models, fields):
    models.weak = Say('"remove the notes"')
    assert said(post(start("cascade", skip=True), **fields))[0] in ("accepted", "strong")


@pytest.mark.parametrize(
    ("output", "draft"),
    [
        ({"type": "json_object"}, '{"remove": 7}'),
        ({"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}, '{"name": "remove", "arguments": {}}'),
    ],
)
def test_json_that_may_be_a_call_is_never_skipped(start, models, output, draft):
    models.weak = Say(draft)
    assert said(post(start("cascade", skip=True), response_format=output))[0] == "strong"
