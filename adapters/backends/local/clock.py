"""Chooses the date that a chat template is told.

Templates print it near the top of the prompt, so a change of date costs a conversation its whole cache.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from datetime import datetime, time, timedelta

_LONGEST_PAUSE = timedelta(hours=1)
_LONGEST_OVERRUN = timedelta(hours=6)
_CONVERSATIONS_KEPT = 4096

# transformers passes a template only plain data, so its clock is replaced from inside.
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_fields.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}"
)


def with_fixed_clock(source: str) -> str:
    """Return a template that takes the date from its variable `date_fields`."""
    if "strftime_now" not in source:
        return source
    return f"{_STRFTIME_NOW}{{{{ '' }}}}{source}"


def date_fields(source: str, day: datetime) -> dict[str, str]:
    """Return the value of each strftime code that a template may use."""
    return {code: day.strftime(code) for code in set(re.findall(r"%-?[a-zA-Z]", source))}


class TemplateDateProvider:
    """Remembers the date that each conversation was told, so that it stays the same across midnight."""

    def __init__(self, now: Callable[[], datetime] = datetime.now) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._seen: OrderedDict[Hashable, tuple[datetime, datetime]] = OrderedDict()
        """The day that each conversation was last told, and when."""

    def day_of(self, conversation: Hashable) -> datetime:
        """Return the start of today. A conversation that runs past midnight keeps its day until it pauses."""
        now = self._now()
        today = datetime.combine(now.date(), time.min)
        with self._lock:
            day, last_turn = self._seen.pop(conversation, (today, now))
            paused = now - last_turn > _LONGEST_PAUSE
            if paused or now - day > timedelta(days=1) + _LONGEST_OVERRUN:
                day = today
            self._seen[conversation] = (day, now)
            if len(self._seen) > _CONVERSATIONS_KEPT:
                self._seen.popitem(last=False)
        return day
