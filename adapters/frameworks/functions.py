"""A declared function: a read looks for a guess that has already run it, and a write voids all guesses."""

import copy
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from agentspec.adapters.frameworks.current import current_session, current_writes
from agentspec.core.jsontext import Json, dumps
from agentspec.policies.prefetch.pending_call import refuse_if_guessing
from agentspec.policies.prefetch.tools import PreparedCall, ToolInvocation
from agentspec.policies.prefetch.wait_limit import WaitLimit

if TYPE_CHECKING:
    from agentspec.policies.prefetch.run import PrefetchRun

log = logging.getLogger(__name__)

_MARK = "__agentspec__"
# LangChain hands a tool its callbacks under this name, and every tool works without.
_NOT_COMPARED = "run_manager"


class DeclaredFunction:
    def __init__(self, function: Callable[..., Any], name: str, *, read_only: bool | None) -> None:
        """`read_only` None: it can take a guess, and each agent says for itself whether it is a read."""
        self.function = function
        self.name = name
        self.read_only = read_only
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_lazy = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        self._hides_async = not self.is_async and inspect.iscoroutinefunction(inspect.unwrap(function))
        self._patience = WaitLimit()
        self._signature: inspect.Signature | None = None
        with suppress(ValueError):  # some built-in functions have none
            self._signature = inspect.signature(function)
        self.wrapper = functools.wraps(function)(self._writer() if read_only is False else self._reader())
        self.wrapper.__name__ = name
        setattr(self.wrapper, _MARK, self)

    def may_start_as(self, outer: object) -> bool:
        """Not under another decorator, which may be a guard that a guess would go around."""
        if self.read_only is not False and getattr(outer, "__func__", outer) is not self.wrapper:
            warn_once(f"{self.name} will not start early. Put agentspec.tool above its other decorators.")
            return False
        return self.read_only is not False

    def prepared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PreparedCall | None:
        if self.is_lazy or self._patience.gets_stuck or (invocation := self._invocation(args, kwargs)) is None:
            return None
        # The function may change its arguments, and they are still to be compared.
        own = copy.deepcopy(dict(kwargs))
        return PreparedCall(invocation, lambda: self.function(*args, **own), self.is_async or self._hides_async)

    def checked(self, arguments: Json) -> Json | None:
        """By the annotations. A value is converted only if it must be: most loops pass on what the model wrote."""
        try:
            return {name: _as_annotated(value, self._types.get(name)) for name, value in arguments.items()}
        except ValidationError:
            return None

    @functools.cached_property
    def _types(self) -> dict[str, TypeAdapter[Any]]:
        hints: dict[str, Any] = {}
        with suppress(NameError, TypeError):
            hints = get_type_hints(self.function, include_extras=True)
        settings = ConfigDict(arbitrary_types_allowed=True)
        # In a tuple, because a model or a dataclass takes no settings from outside.
        return {name: TypeAdapter(tuple[hint], config=settings) for name, hint in hints.items() if name != "return"}  # type: ignore[valid-type]

    def _invocation(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolInvocation | None:
        try:
            bound = self._signature.bind(*args, **kwargs) if self._signature else None
        except TypeError:
            return None
        if bound is None:
            return None
        bound.apply_defaults()
        return ToolInvocation(self, {name: value for name, value in bound.arguments.items() if name != _NOT_COMPARED})

    def _reader(self) -> Callable[..., Any]:
        function = self.function

        def read(*args: Any, **kwargs: Any) -> Any:
            if (session := current_session()) and (invocation := self._invocation(args, kwargs)):
                if self._hides_async:
                    result = function(*args, **kwargs)
                    return _joined(session.run, invocation, result) if inspect.iscoroutine(result) else result
                return session.run.read(invocation, lambda: function(*args, **kwargs), self._patience)
            return function(*args, **kwargs)

        async def aread(*args: Any, **kwargs: Any) -> Any:
            if (session := current_session()) and (invocation := self._invocation(args, kwargs)):
                return await session.run.aread(invocation, lambda: function(*args, **kwargs))
            return await function(*args, **kwargs)

        return self._within(nullcontext) if self.is_lazy else aread if self.is_async else read

    def _writer(self) -> Callable[..., Any]:
        return self._within(lambda: writing(self.name))

    def _within(self, scope: Callable[[], Any]) -> Callable[..., Any]:
        """A function of the same kind, whose whole body runs in the scope."""
        function = self.function

        def plain(*args: Any, **kwargs: Any) -> Any:
            with scope():
                result = function(*args, **kwargs)
            return awaited_within(scope, result) if inspect.iscoroutine(result) else result

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with scope():
                return await function(*args, **kwargs)

        def iterated(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with scope():
                return (yield from function(*args, **kwargs))  # type: ignore[no-any-return]

        async def async_iterated(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with scope():
                async with aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        if self.is_lazy:
            return iterated if inspect.isgeneratorfunction(function) else async_iterated
        return awaited if self.is_async else plain


@contextmanager
def writing(name: str) -> Iterator[None]:
    refuse_if_guessing(name)
    with current_writes().under_way():
        yield


async def awaited_within(scope: Callable[[], Any], coroutine: Coroutine[Any, Any, Any]) -> Any:
    """For an async function under a plain decorator, which looks like a plain function."""
    with closing(coroutine), scope():
        return await coroutine


async def _joined(run: "PrefetchRun", invocation: ToolInvocation, coroutine: Coroutine[Any, Any, Any]) -> Any:
    with closing(coroutine):
        return await run.aread(invocation, lambda: coroutine)


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


def declaration_of(function: object) -> DeclaredFunction | None:
    declared = getattr(function, _MARK, None)
    return declared if isinstance(declared, DeclaredFunction) else None


def declare(function: Callable[..., Any], name: str, *, read_only: bool | None) -> Callable[..., Any]:
    if (earlier := declaration_of(function)) and earlier.wrapper is function:
        if (earlier.name, earlier.read_only) == (name, read_only):
            return function
        function = earlier.function
    return DeclaredFunction(function, name, read_only=read_only).wrapper


def _as_annotated(value: Any, annotation: TypeAdapter[Any] | None) -> Any:
    if annotation is not None:
        try:
            annotation.validate_python((value,), strict=True)
        except ValidationError:
            return annotation.validate_json(dumps([value]), strict=True)[0]
    return value
