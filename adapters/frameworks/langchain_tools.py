"""LangChain's tools. Only the function inside is replaced, so validation, callbacks and artifacts work as ever."""

import inspect
import re
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from agentspec.adapters.frameworks.functions import declaration_of, declare
from agentspec.adapters.frameworks.tools import ToolDescription
from agentspec.core.jsontext import Json
from agentspec.policies.prefetch.tools import PreparedCall

_INJECTED = re.compile("RunnableConfig|ToolRuntime|Injected")


def declare_tool(tool: BaseTool, *, read_only: bool | None) -> None:
    bodies = {
        name: declare(body, getattr(body, "__name__", tool.name), read_only=read_only)
        for name, body in _bodies(tool).items()
    }
    if isinstance(tool, StructuredTool | Tool):
        for name, body in bodies.items():
            setattr(tool, name, body)
    elif bodies != _bodies(tool):
        # A subclass and not an attribute, which a copy of the tool would share with the original.
        own = type(tool)
        object.__setattr__(tool, "__class__", type(own.__name__, (own,), bodies | {"__module__": own.__module__}))


def describe_tool(tool: BaseTool) -> ToolDescription:
    bodies = _bodies(tool).values()
    declared = [(one, body) for body in bodies if (one := declaration_of(body))]
    read_only = next((one.read_only for one, _ in declared), None)
    reads = [one for one, body in declared if one.may_start_as(body)]
    if not reads or any(_is_injected_into(one.function) for one in reads):
        return ToolDescription(tool.name, read_only)
    owner = [] if isinstance(tool, StructuredTool | Tool) else [tool]

    def starter(arguments: Json, on_a_loop: bool) -> PreparedCall | None:
        args, kwargs = tool._to_args_and_kwargs(arguments, None)
        body = next((one for one in reads if one.is_async == on_a_loop), reads[0])
        return body.prepared([*owner, *args], kwargs)

    return ToolDescription(tool.name, read_only, starter, convert_to_openai_tool(tool)["function"].get("parameters"))


def _bodies(tool: BaseTool) -> dict[str, Callable[..., Any]]:
    if isinstance(tool, StructuredTool | Tool):
        return {name: body for name in ("func", "coroutine") if (body := getattr(tool, name))}
    return {
        name: body for name in ("_run", "_arun") if (body := getattr(type(tool), name)) is not getattr(BaseTool, name)
    }


def _is_injected_into(body: Callable[..., Any]) -> bool:
    try:
        hints = get_type_hints(body, include_extras=True)
    except (NameError, TypeError):
        hints = {name: one.annotation for name, one in inspect.signature(body).parameters.items()}
    return "callbacks" in inspect.signature(body).parameters or any(map(_is_injected, hints.values()))


def _is_injected(hint: Any) -> bool:
    marked = isinstance(hint, InjectedToolArg) or (isinstance(hint, type) and issubclass(hint, InjectedToolArg))
    named = _INJECTED.search(hint if isinstance(hint, str) else getattr(hint, "__name__", ""))
    return marked or bool(named) or any(map(_is_injected, get_args(hint)))
