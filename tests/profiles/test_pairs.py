"""A conversation under review, for every pair of a weak and a strong provider."""

import json
import re
import uuid
from types import SimpleNamespace

import pytest

from tests.profiles.refusals import PROVIDERS, refusing
from tests.support.agents import AGENTS
from tests.support.providers import PROTOCOLS, Say


def says(text="", tool=None, path=""):
    calls = ((f"call_{uuid.uuid4().hex}", tool, json.dumps({"p": path})),) if tool else ()
    return Say(text, calls, reasoning=f"Thought {uuid.uuid4().hex}.", piece=1000)


def plays(draft, verdict="OK", **replacement):
    def script(call):
        if "/weak/" in call.path:
            return draft(call)
        marker = re.search(verdict + r"-\d{6}", json.dumps(call.body))
        return says(f"{marker[0]}\n" if marker else "Not reviewed.", **replacement)(call)

    return refusing(script)


@pytest.fixture(scope="module")
def clients(proxy):
    """Stands in for the proxy, so that all agents share two SDK clients, which are slow to make."""
    openai = proxy.openai()
    anthropic = proxy.anthropic()
    return SimpleNamespace(openai=lambda _key: openai, anthropic=lambda _key: anthropic)


def strong_providers_and_clients():
    """Each strong provider meets one of the protocols in every run, and the other two among the slow tests."""
    for number, strong in enumerate(PROVIDERS):
        for client in PROTOCOLS:
            is_always_run = client == PROTOCOLS[number % len(PROTOCOLS)]
            yield pytest.param(strong, client, marks=() if is_always_run else pytest.mark.slow)


@pytest.mark.parametrize(("strong", "client"), list(strong_providers_and_clients()))
def test_three_turns_complete_with_every_weak_provider(clients, upstream, client, strong):
    for weak in PROVIDERS:
        upstream.calls.clear()
        model = f"{weak}+{strong}"
        agent = AGENTS[client](clients, stream=False)

        upstream.script = plays(says(tool="ls", path="read"))
        assert agent.ask(model, thinking=True).calls == [("ls", {"p": "read"})], model
        agent.answer()

        upstream.script = plays(says(tool="cat", path="wrong"), "NO", tool="cat", path="right")
        assert agent.ask(model, thinking=True).calls == [("cat", {"p": "right"})], model
        agent.answer()

        upstream.script = plays(says("All done."))
        assert agent.ask(model, thinking=True).text == "All done.", model
        assert [call.refusal for call in upstream.calls] == [None] * 5, model


@pytest.mark.parametrize("client", PROTOCOLS)
def test_a_conversation_moves_through_every_provider(clients, upstream, client):
    agent = AGENTS[client](clients)
    for name in [*PROVIDERS, "openai", "anthropic"]:
        upstream.script = refusing(says("Looking.", tool="ls", path=name))
        assert agent.ask(name, thinking=True).calls == [("ls", {"p": name})]
        agent.answer()
