"""Cuts a stream of text at the first stop string."""

from collections.abc import Iterable


class StopStringScanner:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def feed(self, text: str) -> str:
        """Add text, and return what is now sure to come before any stop string."""
        if self.found is not None:
            return ""
        text = self._held + text
        # The stop that is complete first wins, as it would if the text came a character at a time.
        hits = []
        for stop in self._stops:
            at = text.find(stop)
            if at >= 0:
                hits.append((at + len(stop), at, stop))
        if hits:
            _, at, self.found = min(hits)
            self._held = ""
            return text[:at]
        sure = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[sure:]
        return text[:sure]

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
