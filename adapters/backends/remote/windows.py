"""Reads a model's context window from a server's list of models."""

from agentspec.core.jsontext import Json

_WINDOW_FIELDS = ("max_model_len", "n_ctx", "context_length")
"""The field of vLLM and SGLang, of llama.cpp, and of OpenRouter.

`n_ctx_train` is left out, since it is not what the server was started with.
"""


def window_in(listed: list[Json], model: str) -> int | None:
    matching = [entry for entry in listed if entry.get("id") == model]
    if not matching and len(listed) == 1:
        matching = listed  # llama.cpp lists its file's name, and answers to any
    for entry in matching:
        meta = entry.get("meta")
        facts = meta | entry if isinstance(meta, dict) else entry
        for name in _WINDOW_FIELDS:
            window = facts.get(name)
            if type(window) is int and window > 0:
                return window
    return None
