"""Which backend answers which model name."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from agentspec.core.backend import Backend, context_window
from agentspec.core.errors import ApiError, suggestion


def is_glob(name: str) -> bool:
    return bool(set(name) & set("*?["))


def entry_for(name: str, entries: Collection[str], default: str | None) -> str | None:
    """An exact name wins, then the first glob that matches, then the default."""
    return name if name in entries else next((glob for glob in entries if fnmatchcase(name, glob)), default)


class ModelCatalog:
    def __init__(
        self,
        backends: Mapping[str, Backend],
        default: str | None = None,
        names: Iterable[str] = (),
        faults: Collection[str] = (),
        answered_by: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`backends` has each after those that it is made of. `names` is the order in which globs are tried.

        `answered_by` has, for a policy, the models that must be able to take any of its requests.
        """
        self._answered_by = answered_by or {}
        self._backends = {name: backends[name] for name in names or backends}
        self._closing = list(reversed(list(backends.values())))
        self._default = default
        self.faults = faults
        """Failures that only a restart mends. Backends add to it."""

    @property
    def names(self) -> list[str]:
        """The names that can be listed: a glob is not one."""
        return [name for name in self._backends if not is_glob(name)]

    def __contains__(self, name: str) -> bool:
        """Whether an entry has exactly this name."""
        return name in self._backends

    def answers(self, name: str) -> bool:
        return self.entry_for(name) is not None

    def find(self, name: str) -> Backend:
        if (entry := self.entry_for(name)) is None:
            message = f"No model is named {name!r}. {suggestion(name, list(self._backends))}"
            raise ApiError(message, 404, code="model_not_found", param="model")
        return self._backends[entry]

    async def context_window(self, name: str) -> int | None:
        """The longest conversation that this name can take, if all the models that answer for it can say."""
        self.find(name)
        entry = self.entry_for(name) or name
        windows = [await context_window(self._backends[one], name) for one in self._answered_by.get(entry, [entry])]
        return None if None in windows else min(filter(None, windows))

    async def aclose(self) -> None:
        for backend in self._closing:
            await backend.aclose()

    def entry_for(self, name: str) -> str | None:
        return entry_for(name, self._backends, self._default)
