"""Timed requests to any Chat Completions server."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, dumps, loads

_TIMEOUT = 1800


@dataclass(frozen=True, slots=True)
class TimedRequestTotals:
    seconds: float = 0
    written: int = 0
    cached: int = 0
    texts: tuple[str, ...] = ()

    def __add__(self, other: "TimedRequestTotals") -> "TimedRequestTotals":
        return TimedRequestTotals(
            self.seconds + other.seconds,
            self.written + other.written,
            self.cached + other.cached,
            self.texts + other.texts,
        )


def timed_request(url: str, model: str, body: Json, key: str = "bench") -> TimedRequestTotals:
    began = time.perf_counter()
    with _reply_to(url, "chat/completions", body | {"model": model}, key, "a chat completion and its usage") as reply:
        seconds = time.perf_counter() - began
        usage = reply["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return TimedRequestTotals(
            seconds, usage["completion_tokens"], cached, (reply["choices"][0]["message"]["content"],)
        )


def logprob_after(url: str, model: str, beginning: str, text: str) -> float:
    """Ask for the log probability of what follows a text's beginning.

    The server counts the tokens, since it may split the text otherwise, and may not list the first few.
    """
    body = {"model": model, "max_tokens": 1, "temperature": 0}
    with _reply_to(url, "completions", body | {"prompt": beginning}, "bench", "a completion and its usage") as reply:
        skipped = reply["usage"]["prompt_tokens"]
    echoing = body | {"prompt": text, "echo": True, "logprobs": 1}
    with _reply_to(url, "completions", echoing, "bench", "the log probabilities of its prompt") as reply:
        usage = reply["usage"]
        listed = reply["choices"][0]["logprobs"]["token_logprobs"]
        of_prompt = listed[: len(listed) - usage["completion_tokens"]]
        return float(sum(of_prompt[skipped - usage["prompt_tokens"] :]))


def timed_requests(url: str, model: str, bodies: Iterable[Json], key: str = "bench") -> TimedRequestTotals:
    return sum((timed_request(url, model, body, key) for body in bodies), TimedRequestTotals())


@contextmanager
def _reply_to(url: str, route: str, body: Json, key: str, wanted: str) -> Iterator[Any]:
    """Post a request and give its reply. A failure to get it, or to find what is `wanted` in it, is named."""
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    request = Request(f"{url.rstrip('/')}/{route}", dumps(body), headers)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT) as response:
            reply = loads(response.read())
        yield reply
    except HTTPError as error:
        detail = error.read(300).decode(errors="replace")
        raise SetupError(f"{request.full_url} answered {error.code}: {detail}") from None
    except (OSError, HTTPException) as error:
        raise SetupError(f"Cannot reach {url}: {getattr(error, 'reason', error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(f"{request.full_url} did not answer with {wanted}.") from None
