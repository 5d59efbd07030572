"""`agentspec.accelerate`: each call of the user's own loop is a run."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, contextmanager
from typing import Any, TypeVar, cast

from agentspec.adapters.frameworks.background_loop import BackgroundLoopHandle, ConfigSource
from agentspec.adapters.frameworks.functions import awaited_within
from agentspec.adapters.frameworks.session import AgentSession
from agentspec.adapters.frameworks.tools import describe, names_in
from agentspec.core.catalog import is_glob
from agentspec.core.errors import suggestion
from agentspec.telemetry.traces import made_current

Loop = TypeVar("Loop", bound=Callable[..., Any])
Opener = Callable[[], AgentSession]


def accelerate(
    tools: Iterable[object] = (), *, read_only: Iterable[str] = (), config: ConfigSource = None
) -> Callable[[Loop], Loop]:
    """Starts the loop's read-only tools before the model asks for them.

    `read_only` declares LangChain tools by name or glob. `config` is an agentspec.toml: its [prefetch] settings apply,
    and its models answer in this process.
    """
    if callable(tools) or isinstance(tools, str):
        raise TypeError("Write @agentspec.accelerate(tools=[...]), with a list of the agent's tools.")
    reads = names_in(read_only)
    known = [describe(one, reads) for one in (tools.values() if isinstance(tools, Mapping) else tools)]
    names = [one.name for one in known]
    if twice := next((one.name for one in known if one.read_only and names.count(one.name) > 1), None):
        raise ValueError(f"Two tools are named {twice!r}. Tell them apart with agentspec.tool(..., name=...).")
    if unknown := next((name for name in reads if name not in names and not is_glob(name)), None):
        raise ValueError(f"read_only names {unknown!r}, which is not among the tools. {suggestion(unknown, names)}")
    address = BackgroundLoopHandle(config)

    def decorate(loop: Loop) -> Loop:
        name = getattr(loop, "__name__", "")
        return cast(
            Loop, functools.wraps(loop)(_of_the_same_kind(loop, lambda: AgentSession(address.home, known, name)))
        )

    return decorate


def _of_the_same_kind(loop: Callable[..., Any], open_session: Opener) -> Callable[..., Any]:
    @contextmanager
    def run() -> Iterator[None]:
        with closing(open_session()) as session, _inside(session):
            yield

    def plain(*args: Any, **kwargs: Any) -> Any:
        with run():
            result = loop(*args, **kwargs)
        return awaited_within(run, result) if inspect.iscoroutine(result) else result

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with run():
            return await loop(*args, **kwargs)

    # Between the items of a generator it is the caller's code that runs, and that is outside the run.
    def iterated(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with closing(open_session()) as session, closing(loop(*args, **kwargs)) as items:
            resume = items.send
            given = None
            while True:
                try:
                    with _inside(session):
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume = items.send
                    given = yield item
                except Exception as error:
                    resume = items.throw
                    given = error

    async def async_iterated(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with closing(open_session()) as session:
            async with aclosing(loop(*args, **kwargs)) as items:
                resume = items.asend
                given = None
                while True:
                    try:
                        with _inside(session):
                            item = await resume(given)
                    except StopAsyncIteration:
                        return
                    try:
                        resume = items.asend
                        given = yield item
                    except Exception as error:
                        resume = items.athrow
                        given = error

    if inspect.isasyncgenfunction(loop):
        return async_iterated
    return awaited if inspect.iscoroutinefunction(loop) else iterated if inspect.isgeneratorfunction(loop) else plain


@contextmanager
def _inside(session: AgentSession) -> Iterator[None]:
    with session.entered(), made_current(session.span), ExitStack() as more:
        if "langchain_core" in sys.modules:
            from agentspec.adapters.frameworks.langchain_models import watching

            more.enter_context(watching(session))
        yield
