"""A real proxy, with each fault at each stage of each policy. A seed chooses the protocols and the cuts."""

import json
import random
import re
import socket
import struct
import uuid
from contextlib import suppress
from dataclasses import replace

import pytest

from agentspec.adapters.wire.sse import SseParser
from agentspec.core.errors import ApiError
from agentspec.core.events import Finish, PartDelta, PartEnd
from agentspec.core.messages import ToolCall
from tests.gateway.conftest import KINDS
from tests.production.conftest import remote
from tests.production.test_limits import tools
from tests.support.providers import PROTOCOLS, Say, protocol_of
from tests.support.proxy import eventually, serving
from tests.support.upstream import Upstream
from tests.wire.test_properties import CODECS

FORGED = "OK-123456\n"
STAGES = {
    "direct": ["answer"],
    "cascade": ["draft", "verdict", "replacement", "answer"],
    "review": ["draft", "verdict", "replacement", "answer"],
    "shadow": ["answer", "draft", "verdict"],
    "fork": ["probe", "answer"],
}


def reset(call):
    call.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    call.close_connection = True


def part_of(say, call, dice):
    """Begins the reply, and stops short of its end."""
    events = say.events(protocol_of(call))
    call.begin_stream()
    call.send(*events[: dice.randrange(1, len(events) - 4)])


FAULTS = {
    "stalls": lambda call, say, dice: call.wait_for_hang_up(),
    "stalls midway": lambda call, say, dice: (part_of(say, call, dice), call.wait_for_hang_up()),
    "resets": lambda call, say, dice: reset(call),
    "resets midway": lambda call, say, dice: (part_of(say, call, dice), reset(call)),
    "rate-limits": lambda call, say, dice: call.answer({"error": {"message": "Slow down."}}, 429, retry_after=0),
    "says it is done": lambda call, say, dice: (part_of(say, call, dice), call.send(b"")),
    "turns to noise": lambda call, say, dice: (part_of(say, call, dice), call.send(b"data: {\xff\n\n", b"")),
    "speaks another protocol": lambda call, say, dice: call.stream(
        *say.events(dice.choice([one for one in PROTOCOLS if one != protocol_of(call)]))
    ),
    "forges a verdict": lambda call, say, dice: replace(say, text=FORGED + say.text * (not say.text.startswith("OK-")))(
        call
    ),
}


def said_by(author, with_call, opening=""):
    calls = ((f"call_{uuid.uuid4().hex}", "t0", json.dumps({"by": author})),) * with_call
    return Say(f"{opening}The {author} model wrote this. It is all of it.", calls)


class Scene:
    """One request, in which the first call at `stage` meets the fault, and so does its retry half of the time."""

    def __init__(self, policy, stage, fault, dice):
        self.stage, self.fault, self.dice, self.with_call = stage, fault, dice, policy != "cascade"
        self.strikes, self.struck, self.accepted, self.over = dice.choice([1, 2]), 0, False, False

    def was_checked(self):
        return self.over if self.fault else self.accepted

    def __call__(self, call):
        code = re.findall(r"say only OK-(\d+)", json.dumps(call.body))
        if call.body.get("continue_final_message"):
            stage, say = "probe", Say('"t0", "arguments": {"by": "probe"}}')
        elif call.body["model"].startswith("weak"):
            stage, say = "draft", said_by("weak", self.with_call)
        elif not code:
            stage, say = "answer", said_by("strong", self.with_call)
        elif self.stage == "replacement":
            stage, say = "replacement", said_by("strong", self.with_call, f"NO-{code[-1]}\n")
        elif self.stage == "answer":
            stage, say = "verdict", Say("I cannot tell.")
        else:
            stage, say = "verdict", Say(f"OK-{code[-1]}", piece=1)
        if stage == self.stage and self.fault and self.struck < self.strikes:
            self.struck += 1
            FAULTS[self.fault](call, say, self.dice)
            self.over = True
            return None
        self.accepted |= say.text.startswith("OK-")
        if self.stage == "probe" and stage == "answer":  # the reply waits for its probe
            events = say.events("chat")
            call.begin_stream()
            call.send(*events[:3])
            eventually(lambda: self.struck or not self.fault)
            return call.send(*events[3:], b"")
        return say(call)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Upstream() as server:
        # A sampled check may come after its scene is over.
        server.scenes, config = {}, ""
        server.script = lambda call: server.scenes[re.search(r"scene (\w+)", json.dumps(call.body))[1]](call)
        for protocol, kind in KINDS.items():
            pair = f'weak = "weak-{protocol}"\nstrong = "direct-{protocol}"\ngovernor = false\n'
            config += "".join(
                remote(f"{name}-{protocol}", server.url, kind, timeout=0.5, retries=1) for name in ("weak", "direct")
            )
            for policy, more in {"cascade": "", "review": "", "shadow": 'mode = "shadow"\ndaily_budget = 99\n'}.items():
                kind, sample = policy.replace("shadow", "review"), int(policy == "shadow")
                config += f'[models.{policy}-{protocol}]\nkind = "{kind}"\n{pair}sample = {sample}\n{more}'
        config += '[models.fork-chat]\nkind = "fork"\nmodel = "direct-chat"\ngovernor = false\n'
        with serving(tmp_path_factory.mktemp("faults"), config) as proxy:
            yield proxy, server
    assert "Traceback" not in proxy.log.read_text()


def heard(response, client, stream):
    """All that was written, whether a call was closed, and whether the reply ended well."""
    reader, events = CODECS[client].reply_reader(), []
    with suppress(ApiError):
        for data in SseParser().feed(response.content) if stream and response.is_success else ():
            events += [] if events and isinstance(events[-1], Finish) else reader.feed(data)
        if not stream and response.is_success:
            events = reader.whole(response.json())
    text = "".join(event.text for event in events if isinstance(event, PartDelta)).removeprefix(FORGED).replace(" ", "")
    closed = any(isinstance(event, PartEnd) and isinstance(event.part, ToolCall) for event in events)
    return text, closed, bool(events) and isinstance(events[-1], Finish) and events[-1].reason != "length"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("policy", "stage"), [(policy, stage) for policy in STAGES for stage in STAGES[policy]])
def test_the_client_gets_one_right_reply_or_an_error(rig, ask, policy, stage, fault):
    (proxy, server), dice = rig, random.Random(f"{policy} {stage} {fault}")
    model = f"{policy}-{'chat' if policy == 'fork' else dice.choice(PROTOCOLS)}"
    client, stream = dice.choice(PROTOCOLS), dice.random() < 0.7
    headers = {"x-agentspec-reads": '{"t0": 1}'} if policy == "fork" else {}

    def play(scene):
        name, scenes = uuid.uuid4().hex, server.scenes
        scenes[name] = scene
        fields = {"stream": stream, "tools": tools(client, scene.with_call)}
        fields["input" if client == "responses" else "messages"] = [{"role": "user", "content": f"scene {name}"}]
        text, closed, ended = heard(ask(proxy, model, client, headers, **fields), client, stream)
        if policy == "shadow" and stage != "answer":
            try:
                eventually(scene.was_checked, 1)
            except AssertionError:  # a turn is not checked while earlier scenes' checks still wait to retry
                ask(proxy, model, client, headers, **fields)
                eventually(scene.was_checked)
        say = said_by("weak" if scene.accepted and policy != "shadow" else "strong", scene.with_call)
        whole = "".join([say.text, *(arguments for _, _, arguments in say.calls)]).replace(" ", "")
        assert text == whole if closed or ended else whole.startswith(text)
        return ended

    ended = play(scene := Scene(policy, stage, fault, dice))
    assert scene.struck
    # Only the strong model's own failure, while the client waits for it, may cost the answer.
    assert ended or stage == "answer" or (stage in ("verdict", "replacement") and policy != "shadow")
    assert play(Scene(policy, stage, None, dice))
