from contextlib import aclosing

import pytest

from agentspec.adapters.backends.local.earlier_replies import KEPT_TOKENS, DraftingReplyCache
from agentspec.assembly import open_store
from agentspec.config import Config
from agentspec.engine.drafting.lookup import GAP
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    async with aclosing(open_store(Config(state_dir=str(tmp_path), redis_url=url))) as store:
        yield store


async def save(store, *replies):
    async with aclosing(DraftingReplyCache(store, "vocabulary", 100)) as history:
        for reply in replies:
            sequence = Sequence([9, 8, 7, 6, 5], TokenSampler(), len(reply), scope="ann")
            for token in reply:
                sequence.append(token)
            history.add(sequence, len(reply))


async def read(store, caller="ann", vocabulary="vocabulary", size=100):
    async with aclosing(DraftingReplyCache(store, vocabulary, size)) as history:
        return (await history.of(caller)).tolist()


async def test_replies_outlive_the_process_for_their_caller_and_vocabulary_alone(store):
    await save(store, [1, 2])
    await save(store, [3])
    assert await read(store) == [8, 7, 6, 5, 1, 2, GAP, 8, 7, 6, 5, 3, GAP]
    assert await read(store, caller="bob") == await read(store, vocabulary="other") == []


async def test_the_oldest_replies_go_first(store):
    await save(store, *([number] * 2000 for number in range(10, 30)))
    tokens = await read(store)
    assert (len(tokens), 10 in tokens, tokens.count(29)) == (KEPT_TOKENS, False, 2000)


async def test_tokens_that_the_model_lacks_are_never_offered(store):
    await save(store, [99])
    assert await read(store, size=50) == []
