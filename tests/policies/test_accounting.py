"""The accounting on records alone, and the calls that make them."""

import asyncio

import pytest
from pydantic import TypeAdapter

from agentspec.config import RemoteModelSettings
from agentspec.core.events import Finish, Usage
from agentspec.core.messages import Message, Text
from agentspec.core.outcomes import CallOutcome, GuessOutcome, ReplyPath
from agentspec.core.reply import collect
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.policies import accounting
from agentspec.policies.call import BackendWithPrice, ModelCalls
from agentspec.policies.latency import LatencyModel
from agentspec.policies.record import CallRecord, DraftClassification, GuessRecord, TurnOutcome, TurnPlan, TurnRecord

PLAN = TurnPlan("after the user")
READ = DraftClassification("read", "cat", ReplyPath.READ, only_reads=True)


def baseline(read_agreement=1):
    """A strong model with no cache, which takes 1 s and 20 ms a token, and charges 1 for input and 5 for output."""
    latency = LatencyModel({})
    for tokens in (10, 100, 300):
        latency.learn(Usage(0, tokens), 1 + tokens / 50, full_turn=True)
    latency.learn(Usage(1000, 0), 1, full_turn=False)
    return accounting.StrongModelBaseline(
        latency, lambda usage: usage.input_tokens + 5 * usage.output_tokens, read_agreement
    )


def call(role, outcome, started, ended, cost, written=100):
    return CallRecord(role, "m", outcome, Usage(1000, written), started, ended, cost)


def saved(savings):
    return pytest.approx((savings["seconds"].saved, savings["cost"].saved), abs=0.01)


DRAFT = call("draft", CallOutcome.ACCEPTED, 0, 0.5, 150)
ACCEPTED = TurnRecord(
    PLAN,
    (DRAFT, call("review", CallOutcome.ACCEPTED, 0.5, 1.6, 1025, written=5)),
    TurnOutcome(ReplyPath.ACCEPTED, route=DraftClassification("write", "rm"), agreed=True),
)


def test_records_from_a_log_are_accounted_with_no_server():
    line = TypeAdapter(TurnRecord).dump_json(ACCEPTED)
    record = TypeAdapter(TurnRecord).validate_json(line)
    assert record == ACCEPTED
    assert saved(accounting.turn_savings(record, baseline())) == (3 - 1.6, 1500 - 150 - 1025)


def test_a_read_is_credited_as_far_as_the_strong_model_wants_such_reads():
    record = TurnRecord(PLAN, (DRAFT,), TurnOutcome(ReplyPath.READ, route=READ))
    assert saved(accounting.turn_savings(record, baseline(0.5))) == (1.5 - 0.5, 750 - 150)


def test_calls_that_overlap_cost_their_sum_and_take_the_clients_wait():
    calls = (call("draft", CallOutcome.CANCELLED, 1, 2, 150), call("answer", CallOutcome.USED, 0, 3, 1500))
    assert saved(accounting.turn_savings(TurnRecord(PLAN, calls, TurnOutcome()), baseline())) == (0, -150)


def test_an_abandoned_turn_loses_only_what_was_extra():
    assert saved(accounting.unanswered_savings(ACCEPTED)) == (-0.5, -150)


def test_a_rehearsal_projects_what_the_live_turn_would_have_saved():
    answer = call("answer", CallOutcome.USED, 0, 3, 1500)
    live = accounting.turn_savings(ACCEPTED, baseline())
    assert saved(accounting.projected_savings(ACCEPTED, answer, baseline())) == (live["seconds"][0], live["cost"][0])


@pytest.mark.parametrize(
    ("outcome", "head_start", "seconds"),
    [(GuessOutcome.USED, 5, 2), (GuessOutcome.USED, 0.5, 0.5), (GuessOutcome.FAILED, 0.5, -1.5), ("unused", None, 0)],
)
def test_a_guess_saves_the_wait_that_it_hid(outcome, head_start, seconds):
    assert accounting.guess_saving(GuessRecord(outcome, 2, head_start)).saved == seconds


class Model:
    def __init__(self, ends):
        self.ends = ends

    async def stream(self, request):
        await self.ends.wait()
        yield Finish("stop", Usage(7, 3))


async def test_calls_share_a_clock_and_one_that_is_left_running_is_cancelled_and_billed():
    ticks = iter(range(100))
    request = Request("m", (Message("user", (Text("word " * 400),)),))
    entry = RemoteModelSettings(kind="openai", price={"input": 1e6, "output": 0})
    quick, never = asyncio.Event(), asyncio.Event()

    async def ask(role, ends):
        async with calls.add(role, BackendWithPrice(Model(ends), entry), request).streamed() as events:
            await collect(events)

    async with ModelCalls(Span(), clock=lambda: next(ticks)) as calls:
        calls.in_background(ask("draft", never))
        answering = calls.in_background(ask("answer", quick))
        quick.set()
        await answering
    draft, answer = calls.finished()
    assert draft.started < answer.started < answer.ended < draft.ended
    assert (draft.outcome, draft.is_measured, answer.cost) == (CallOutcome.CANCELLED, False, 7)
    assert draft.cost == draft.usage.input_tokens > 400
