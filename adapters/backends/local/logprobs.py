"""Turns a sampled token's log probabilities into a reply event."""

from dataclasses import replace

from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.events import Logprobs, TokenLogprob
from agentspec.engine.sampler import SampledToken


def logprobs_of(pick: SampledToken, vocabulary: Vocabulary) -> list[Logprobs]:
    """Return one event, or none if the request did not ask for them."""
    if pick.logprob is None:
        return []

    def described(token: int, logprob: float) -> TokenLogprob:
        spelling = vocabulary.spelling(token)
        return TokenLogprob(spelling.decode(errors="backslashreplace"), logprob, spelling)

    alternatives = tuple(described(*alternative) for alternative in pick.alternatives)
    return [Logprobs((replace(described(pick.token, pick.logprob), alternatives=alternatives),))]
