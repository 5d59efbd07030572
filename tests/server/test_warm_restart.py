"""A real model's KV and replies, taken up by the next process."""

import pytest

from tests.support.models import SMALL_MODEL
from tests.support.proxy import serving

MODEL = f'[models.m]\nkind = "local"\nmodel = "{SMALL_MODEL}"\ndevice = "cpu"\n'
LIST = " ".join(f"Shelf {number} holds {number * 7} jars." for number in range(30))


def ask(proxy, key="mine"):
    messages = [{"role": "user", "content": f"{LIST}\nWrite a short poem about the sea."}]
    return proxy.openai(key).chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=30, logprobs=True
    )


@pytest.mark.parametrize("shared", ["disk", pytest.param("redis", marks=pytest.mark.slow)])
def test_the_next_process_resumes_warm_and_writes_the_same(tmp_path, shared, redis_server):
    config, other = MODEL, tmp_path
    if shared == "redis":
        config, other = f'redis_url = "{redis_server.url}"\n{MODEL}', tmp_path / "replica"
        other.mkdir()
    with serving(tmp_path, config) as first:
        cold = ask(first)
        first.process.terminate()
        first.process.wait(60)
    with serving(other, config) as second:
        stranger, warm = ask(second, "theirs"), ask(second)

    assert cold.choices == warm.choices == stranger.choices
    reused = [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, stranger, warm)]
    assert reused[:2] == [0, 0]
    assert reused[2] > warm.usage.prompt_tokens - 64
    drafted = [reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in (stranger, warm)]
    assert drafted[0] < drafted[1]
