"""The scripts of sed and jq that only select from their input, and that end."""

import re

# Other scripts of sed's can write files and run commands.
_LINE_RANGES = re.compile(r"(\d+(,(\d+|\$))?p;?)+")

_JQ_FUNCTIONS = (
    "add all and any arrays ascii_downcase ascii_upcase contains else empty end endswith false first flatten "
    "from_entries group_by has if join keys keys_unsorted last length map max max_by min min_by not null objects or "
    "paths reverse select sort sort_by split startswith strings test then to_entries tonumber tostring true type "
    "unique unique_by values with_entries"
)
# Left out: definitions and loops, which may never end; variables and imports, which reach beyond the input;
# and assignment and arithmetic, which can fill the memory.
_JQ_FILTER = re.compile(
    rf"""(?>
        "(?:[^"\\]|\\[^(])*"                     # a string with nothing interpolated
      | \.[A-Za-z_]\w*                           # a field
      | [{{,](?:\ *\w+\ *,)*\ *\w+\ *[:}}]       # an object's keys
      | @(?:csv|tsv|json)\b
      | (?:{_JQ_FUNCTIONS.replace(" ", "|")})\b
      | [=!<>]= | // | -?\d+\b | [ .,:?|<>()\[\]{{}}]
    )+""",
    re.VERBOSE | re.ASCII,
)


def is_line_range(script: str) -> bool:
    return bool(_LINE_RANGES.fullmatch(script))


def is_jq_selection(script: str) -> bool:
    # Each of these may multiply the output.
    is_small = script.count("..") <= 1 and script.count("|") <= 8 and script.count(",") <= 12
    return is_small and bool(_JQ_FILTER.fullmatch(script))
