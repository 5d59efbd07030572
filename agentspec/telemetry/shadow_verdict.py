"""Concludes from shadow mode's sample whether to go live."""

import json
import math
import re

from agentspec.core.jsontext import Json
from agentspec.telemetry.intervals import ratio_of
from agentspec.telemetry.ledger import Counts

_FEWEST_SAMPLES = 20
_SURE_GAIN = 0.01
"""Go live once the saving is surely above this share."""
_LITTLE = 0.03
"""Otherwise, do not once it is surely below this one."""


def shadow_verdict(total: Counts) -> Json:
    """Return the `decision`, the `measure` that it goes by, and the `more_turns` that an open one is likely to need."""
    measure = "cost" if total["checks_for_cost"] else "seconds"
    samples = total[f"{measure}_n"]
    verdict: Json = {"decision": "wait", "measure": measure, "more_turns": None}
    if not (samples and total[f"{measure}_alone"] > 0):
        return verdict

    value, low, high = ratio_of(total, measure)
    needed = float(_FEWEST_SAMPLES)
    if low is not None and high is not None and samples >= _FEWEST_SAMPLES:
        if low > _SURE_GAIN:
            return verdict | {"decision": "go live"}
        if high < _LITTLE:
            return verdict | {"decision": "do not go live"}
        # An interval narrows with the square root of the sample.
        margin = max(value - _SURE_GAIN, _LITTLE - value)
        needed = samples * ((high - value) / margin) ** 2
    turns_per_sample = max(1, total["turns"] / samples)
    return verdict | {"more_turns": math.ceil(max(1, needed - samples) * turns_per_sample)}


def verdict_sentence(policy: str, verdict: Json) -> str:
    saved = "money" if verdict["measure"] == "cost" else "time"
    if verdict["decision"] == "go live":
        return f'Go live: it surely saves {saved}. Set mode = "live" in {config_table(policy)}, or leave out --shadow.'
    if verdict["decision"] == "do not go live":
        return f"Do not go live: it would save under {_LITTLE:.0%} of the {saved}."
    if verdict["more_turns"] is None:
        return f"No verdict yet: no sampled turn has shown the {saved} that it would save."
    return f"No verdict yet: about {verdict['more_turns']:,} more turns are needed."


def config_table(entry: str) -> str:
    """Return the heading of an entry's table as the config has it. TOML quotes a name such as gpt-4.1 or claude-*."""
    key = entry if re.fullmatch(r"[\w-]+", entry, re.ASCII) else json.dumps(entry, ensure_ascii=False)
    return f"[models.{key}]"
