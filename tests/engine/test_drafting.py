"""The sources of drafts and their controller. Costs are set, not timed."""

import random
from itertools import islice, product

import numpy as np
import pytest

from agentspec.engine.arrays import common_length
from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.drafting.calibration import AcceptanceCalibration, TokenCalibration, evidence
from agentspec.engine.drafting.lookup import GAP, PromptLookup
from agentspec.engine.drafting.small_model import DraftModelSource
from agentspec.engine.engine import Engine
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.models import HashRunner, SetCurve, controller, finish, save_tiny_model, tuned_runner, written

TEXT = random.Random(0).choices(range(1000), k=3000)


def guess(source, tokens, earlier=()):
    sequence = Sequence(tokens, TokenSampler(), 1)
    sequence.earlier_replies = np.array(earlier, np.int32)
    return source.guess(sequence, sequence.tokens)


def test_a_lookup_prefers_the_longer_match_and_then_the_later():
    assert guess(PromptLookup(), [1, 2, 3, 7, 0, 3, 8, 0, 3, 8, 1, 2, 3]).token == 7
    assert guess(PromptLookup(), [9, 3, 7, 0, 3, 8, 1, 3]).token == 8
    assert guess(PromptLookup(), [1, 2, 3]) is None
    assert guess(PromptLookup(), [1]) is None


def test_among_matches_of_one_length_the_majority_wins():
    assert guess(PromptLookup(), [10, 1, 7, 11, 1, 7, 12, 1, 8, 13, 1]).token == 7


def test_a_lookup_is_surer_of_a_longer_match():
    claims = [guess(PromptLookup(), [*TEXT[:31], 1000, *TEXT[30 - length : 30]]) for length in (1, 3, 10)]
    assert {claim.token for claim in claims} == {TEXT[30]}
    assert claims[0].probability < claims[1].probability < claims[2].probability < 1


def test_a_lookup_does_not_run_from_one_reply_into_the_next():
    assert guess(PromptLookup(), [0, 1], earlier=[1, 2, GAP, 3]).token == 2
    assert guess(PromptLookup(), [1, 2], earlier=[1, 2, GAP, 3]) is None


def test_of_equal_matches_the_one_that_is_being_edited_wins():
    line = [20, 21, 22, 23, 24, 25]
    assert guess(PromptLookup(), [*line, 30, 1, 7, *TEXT[:40], 31, 1, 8, *TEXT[40:80], *line, 32, 1]).token == 7


def test_the_longest_match_is_found_among_many_short_ones():
    short = [token for other in TEXT[:300] for token in (other + 2000, 1, 8)]
    assert guess(PromptLookup(), [*range(10, 30), 1, 7, *short, *range(10, 30), 1]).token == 7


def test_a_copy_is_proposed_as_far_as_its_originals_agree():
    start = TEXT[:20]
    assert guess(PromptLookup(), [*start, 1, 2, 3, 4, *start, 1, 2, 3, 5, *start]).run == (2, 3)
    assert guess(PromptLookup(), start, earlier=[*start, 1, 2, GAP, 3]).run == (2,)
    assert guess(PromptLookup(), [*start, 1, 2, 3, *start[-3:]]).run == ()


class CountedLookup(PromptLookup):
    asked = 0

    def guess(self, sequence, tokens):
        self.asked += 1
        return super().guess(sequence, tokens)


def follow(drafter, sequence, reply):
    """Write this reply, and return each step's draft and how much of it was right."""
    steps = []
    while (start := sequence.length - sequence.prompt_length) < len(reply):
        limits = {sequence: min(31, len(reply) - start - 1)}
        draft = drafter.drafts(limits, {sequence: ForwardPassShape(1, sequence.length, 1)})[sequence]
        right = common_length(np.array(draft), np.array(reply[start:]))
        picked = reply[start : start + right + 1]
        for token in picked:
            sequence.append(token)
        drafter.learn(sequence, picked)
        steps.append((draft, right))
    return steps


def test_a_long_copy_takes_few_lookups_and_is_found_again_after_an_edit():
    lookup, reply = CountedLookup(), [*TEXT[:300], 1000, *TEXT[303:600]]
    steps = follow(controller(lookup, row=0.01), Sequence(TEXT[:700], TokenSampler(), 700), reply)
    assert len(steps) < 40
    assert sum(right < len(draft) for draft, right in steps) <= 2
    assert lookup.asked < 60


def test_no_row_is_spent_on_an_end_token():
    reply = [*TEXT[:60], 1000]
    sequence = Sequence([*reply, *TEXT[60:99]], TokenSampler(), 200, end_tokens={1000})
    drafts = [draft for draft, _ in follow(controller(row=0.01), sequence, [*reply, *TEXT[60:99]])]
    assert sum(map(len, drafts)) > 60
    assert not any(1000 in draft for draft in drafts)


def test_a_token_at_which_copies_have_ended_is_trusted_less():
    calibration = TokenCalibration()
    for _ in range(10):
        calibration.learn_run(1, 2, 0 - calibration.run_chance(1, 2))
        calibration.learn_run(3, 4, 1 - calibration.run_chance(3, 4))
    assert calibration.run_chance(1, 2) < 0.3 < 0.8 < calibration.run_chance(3, 4)


def test_calibration_learns_how_often_each_claim_comes_true():
    calibration, chance, truth = AcceptanceCalibration(), random.Random(0), {0.5: 0.1, 0.9: 0.6}
    for claim in chance.choices(list(truth), k=6000):
        seen = evidence(TokenProposal(0, claim), [])
        calibration.learn(seen, (chance.random() < truth[claim]) - calibration.chance(seen, 0))
    assert {claim: calibration.chance(evidence(TokenProposal(0, claim), []), 0) for claim in truth} == pytest.approx(
        truth, abs=0.1
    )


def test_the_cost_curve_recovers_a_machine_from_noisy_passes_and_stalls():
    def seconds(rows, context):
        return 0.02 + 0.003 * max(0, rows - 4) + context * (1e-6 + 2e-7 * rows)

    curve, chance = ForwardPassCostModel(), random.Random(0)
    for lap, rows, context in product(range(5), (1, 2, 4, 6, 12, 48, 192), (0, 1000, 4000)):
        stall = 20 if (lap + rows) % 5 == 0 else 1
        curve.record([ForwardPassShape(rows, context, 1)], seconds(rows, context) * chance.uniform(0.95, 1.05) * stall)
    for rows, context in product((1, 5, 30), (500, 6000)):
        assert curve.seconds([ForwardPassShape(rows, context, 1)]) == pytest.approx(seconds(rows, context), rel=0.15)

    for own, others in product((1, 3, 9), (0, 2, 20)):
        rest = ForwardPassShape(others, 500, 0)
        passes = [curve.seconds([ForwardPassShape(own + more, 3000, 1 + more), rest]) for more in range(13)]
        further = curve.row_seconds(own + others, ForwardPassShape(own, 3000, 1))
        assert list(islice(further, 12)) == pytest.approx(np.diff(passes))


class Oracle(DraftSource):
    """Right about TEXT at this rate, and always claims the same."""

    def __init__(self, rate, claim=None, cost=0):
        self.rate, self.claim, self.cost = rate, claim or rate, cost
        self.chance, self.asked = random.Random(rate), 0

    def seconds(self, sequence, tokens):
        return self.cost

    def guess(self, sequence, tokens):
        self.asked += 1
        error = 0 if self.chance.random() < self.rate else self.chance.randrange(1, 1000)
        return TokenProposal((TEXT[len(tokens)] + error) % 1000, self.claim)


def speed_up(drafter, row, streams=1, tokens=2000, token_at=lambda position, draft: TEXT[position]):
    """A simulation: a pass costs 1, and `row` for each of its rows. Also gives the mean length of a draft."""
    sequences = [Sequence(TEXT[:1], TokenSampler(), 2900, scope=str(caller)) for caller in range(streams)]
    seconds, lengths = 0, []
    while sequences[0].length < tokens:
        drafts = drafter.drafts(
            dict.fromkeys(sequences, 31), {one: ForwardPassShape(1, one.length, 1) for one in sequences}
        )
        seconds += 1 + row * sum(1 + len(draft) for draft in drafts.values())
        for sequence, draft in drafts.items():
            start = sequence.length
            for drafted in [*draft, None]:
                sequence.append(token := token_at(sequence.length, drafted))
                if token != drafted:
                    break
            drafter.learn(sequence, sequence.tokens[start:].tolist())
            lengths.append(len(draft))
    return sum(one.length - 1 for one in sequences) / streams * (1 + row * streams) / seconds, np.mean(lengths)


@pytest.mark.parametrize(("rate", "row"), [(0.9, 0.1), (0.9, 0.5), (0.6, 0.1), (0.6, 0.5), (0.2, 0.5)])
@pytest.mark.parametrize("claim", [0.3, 0.95])
def test_whatever_a_source_claims_the_drafts_come_near_the_best_fixed_length(rate, row, claim):
    best = max((1 - rate**rows) / (1 - rate) * (1 + row) / (1 + row * rows) for rows in range(1, 33))
    assert speed_up(controller(Oracle(rate, claim), row=row), row)[0] > 0.92 * best


def test_drafts_shrink_under_load_down_to_none():
    lengths = [speed_up(controller(Oracle(0.7)), 0.1, streams, tokens=150)[1] for streams in (1, 8, 64)]
    assert lengths[0] > 2 > lengths[1] > 0.5 > 0.1 > lengths[2]


def test_beside_a_prompt_no_row_is_spent_on_a_pass_that_runs_anyway():
    """Rows are all that a stream adds here, so a draft can only add to them."""
    stream, prompt = Sequence(TEXT[:1], TokenSampler(), 99), Sequence(TEXT, TokenSampler(), 1)
    alone = {stream: ForwardPassShape(1, 0, 1)}
    assert controller(Oracle(1, 0.9)).drafts({stream: 31}, alone)[stream]
    assert not controller(Oracle(1, 0.9)).drafts({stream: 31}, alone | {prompt: ForwardPassShape(48, 0, 0)})[stream]


def test_the_source_with_the_better_record_is_believed():
    alone, _ = speed_up(controller(Oracle(0.85, 0.5)), 0.1)
    assert speed_up(controller(Oracle(0.1, 0.95), Oracle(0.85, 0.5)), 0.1)[0] > 0.9 * alone


def test_a_source_that_costs_time_is_asked_only_where_it_pays():
    cheap, dear, needless = Oracle(0.8, cost=0.1), Oracle(0.8, cost=1.5), Oracle(0.8, cost=0.1)
    for sources in ([cheap], [dear], [Oracle(0.98), needless]):
        speed_up(controller(*sources), 0.1)
    assert cheap.asked > 1500
    assert max(dear.asked, needless.asked) < 100


@pytest.mark.parametrize("row", [0.05, 0.5])
def test_text_that_foils_every_draft_loses_little(row):
    def spiteful(position, drafted):
        return TEXT[position] if drafted is None else 1001

    assert speed_up(controller(Oracle(1), row=row), row, token_at=spiteful)[0] > 0.98


def test_a_source_that_fails_costs_only_its_drafts(caplog):
    broken = Oracle(1)
    broken.guess = lambda sequence, tokens: 1 / 0
    finish(Engine(HashRunner(99), controller(broken)), sequence := Sequence([1], TokenSampler(), 9))
    assert (len(written(sequence)), "Drafting failed" in caplog.text) == (9, True)


@pytest.mark.parametrize("streams", [1, 3, 6])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, streams):
    """So each lane holds the KV of the sequence that uses it, also when there are more sequences than lanes."""
    _, checkpoint = save_tiny_model(tmp_path)
    small = DraftModelSource(tuned_runner(checkpoint, 1024), SetCurve(0.01, 0), 203, 203)
    small.guess = lambda *given, guess=small.guess: guess(*given)._replace(probability=0.9)
    sequences = [Sequence([5] * 20 + [10 + number], TokenSampler(), 80) for number in range(streams)]
    progress = finish(Engine(tuned_runner(checkpoint, 1400), controller(small)), *sequences)
    assert sum(step.accepted for step in progress) == sum(step.drafted for step in progress) > 40 * streams


def test_a_small_model_starts_again_from_the_last_tokens_when_its_lane_is_full(tmp_path):
    _, checkpoint = save_tiny_model(tmp_path)
    small, alone = DraftModelSource(tuned_runner(checkpoint, 256), SetCurve(), 203, 203), tuned_runner(checkpoint, 64)
    text = np.array(TEXT, np.int32) % 203
    for end in range(300, 400):
        seen = text[end - 32 - (end - 300) % 33 : end]
        (logits,) = alone.forward([SequenceChunk(seen, np.arange(len(seen), dtype=np.int32), 1)])
        assert guess(small, text[:end]).token == logits.argmax()
