"""Changes one place in a JSON value, since changed bytes seldom leave it valid."""

import json
import re
from pathlib import Path

# Every word that a codec looks for.
_SOURCE = "".join(path.read_text() for path in (Path(__file__).parents[2] / "adapters/wire").rglob("*.py"))
FIELDS = sorted(set(re.findall(r'"([a-z_.]+)"', _SOURCE)))
ODD = [None, True, 0, -1, 1.5, 1e308, 10**30, "", " ", "x", "\ud83d", [], [None], [[]], [{}], {}, {"type": "x"}]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(data, dice):
    """None if it is not JSON lines."""
    try:
        lines = [json.loads(line) for line in data.split(b"\n")]
    except (ValueError, RecursionError):
        return None
    found = list(places(lines))
    (holder, key), (other, other_key) = dice.choice(found), dice.choice(found)
    borrowed = json.loads(json.dumps(dice.choice([other[other_key], dice.choice(ODD)])))
    match dice.randrange(5):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, borrowed)
        case 1:
            holder[dice.choice([str(other_key), *FIELDS])] = borrowed
        case 2:
            holder[key] = dice.choice(FIELDS)
        case _:
            holder[key] = borrowed
    return "\n".join(map(json.dumps, lines)).encode()
