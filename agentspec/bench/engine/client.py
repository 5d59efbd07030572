"""Timed requests to any Chat Completions server."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPException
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
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    request = Request(f"{url.rstrip('/')}/chat/completions", dumps(body | {"model": model}), headers)
    began = time.perf_counter()
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT) as response:
            reply = loads(response.read())
        seconds = time.perf_counter() - began
        usage = reply["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return TimedRequestTotals(
            seconds, usage["completion_tokens"], cached, (reply["choices"][0]["message"]["content"],)
        )
    except HTTPError as error:
        detail = error.read(300).decode(errors="replace")
        raise SetupError(f"{request.full_url} answered {error.code}: {detail}") from None
    except (OSError, HTTPException) as error:
        raise SetupError(f"Cannot reach {url}: {getattr(error, 'reason', error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(f"{request.full_url} did not answer with a chat completion and its usage.") from None


def timed_requests(url: str, model: str, bodies: Iterable[Json], key: str = "bench") -> TimedRequestTotals:
    return sum((timed_request(url, model, body, key) for body in bodies), TimedRequestTotals())
