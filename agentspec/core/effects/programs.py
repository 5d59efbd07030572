"""Programs that only read, as long as they are given no option but these. A new one is a new row."""

from dataclasses import dataclass
from typing import Literal

Operands = Literal["files", "pattern and files", "line range and files", "filter and files", "text", "none"]


@dataclass(frozen=True, slots=True)
class ReadOnlyProgram:
    switches: str = ""
    """The letters that take no value."""
    valued: str = ""
    """The letters that take one."""
    long: str = ""
    """Long options, apart by spaces. One that ends in = may have its value in the next word."""
    operands: Operands = "files"
    counts: bool = False
    """It takes a bare number, as in `head -20`."""
    harmless: bool = False
    """No option writes or runs anything, so it does not matter if a glob finds a file whose name looks like one."""
    reads_input: bool = False
    """Given no file it reads standard input, and so may wait for ever unless it follows a pipe."""
    numeric_values: bool = False
    """The value of each option must be a number."""


_MATCHING = (
    "line-number ignore-case invert-match word-regexp line-regexp fixed-strings files-with-matches "
    "files-without-match count only-matching quiet with-filename no-filename no-messages color "
    "regexp= max-count= after-context= before-context= context"  # BSD takes no word after --context
)
_GREP = ReadOnlyProgram(
    "nirvwxFEGPlLcoqsHhIa",
    "emABC",
    f"{_MATCHING} recursive extended-regexp include= exclude= exclude-dir=",
    "pattern and files",
    counts=True,
    harmless=True,
    reads_input=True,
)
_CHANGES = (
    "stat shortstat numstat name-only name-status patch no-patch no-color color no-ext-diff unified word-diff "
    "ignore-all-space diff-filter"
)
_COMMITS = (
    f"{_CHANGES} oneline graph decorate all follow reverse no-merges merges first-parent abbrev-commit format pretty "
    "max-count= since= until= author= grep= date="
)

PROGRAMS = {
    "cat": ReadOnlyProgram("nbsAvetET", long="number", harmless=True, reads_input=True),
    "cut": ReadOnlyProgram("s", "dfcb", harmless=True, reads_input=True),
    "diff": ReadOnlyProgram("uqwbBi", "U", "brief unified"),
    "du": ReadOnlyProgram("shackm", "d", "max-depth=", harmless=True),
    "grep": _GREP,
    "egrep": _GREP,
    "head": ReadOnlyProgram("qv", "nc", "lines= bytes=", counts=True, harmless=True, reads_input=True),
    "jq": ReadOnlyProgram(
        "rcjsSeMC", long="raw-output compact-output slurp sort-keys", operands="filter and files", reads_input=True
    ),
    "ls": ReadOnlyProgram("1aAdFhilnprRsStG", long="all color group-directories-first", harmless=True),
    "nl": ReadOnlyProgram("", "bwsv", harmless=True, reads_input=True),
    "pwd": ReadOnlyProgram("LP", operands="none"),
    "rg": ReadOnlyProgram(
        "nNisSvwxFPlcoqHIUu",
        "emABCgtT",
        f"{_MATCHING} files hidden no-ignore no-heading heading smart-case multiline column "
        "glob= iglob= type= type-not= max-depth= max-columns= sort=",
        "pattern and files",
    ),
    "sed": ReadOnlyProgram("n", operands="line range and files", reads_input=True),
    "sort": ReadOnlyProgram("nrufhVb", "kt", "unique reverse numeric-sort", reads_input=True),
    "stat": ReadOnlyProgram(harmless=True),
    # `tail -cf` is an old way to say --follow.
    "tail": ReadOnlyProgram("qv", "nc", "lines= bytes=", counts=True, reads_input=True, numeric_values=True),
    "test": ReadOnlyProgram("defrs"),
    "tr": ReadOnlyProgram("cds", operands="text", reads_input=True),
    "uniq": ReadOnlyProgram("cdui", operands="none", reads_input=True),  # a second operand would be written to
    "wc": ReadOnlyProgram("lwcmL", long="lines words bytes", harmless=True, reads_input=True),
    "git blame": ReadOnlyProgram("wsel", "L"),
    "git branch": ReadOnlyProgram("arv", long="show-current list all", operands="none"),
    "git diff": ReadOnlyProgram("pw", "U", f"{_CHANGES} cached staged check"),
    "git grep": ReadOnlyProgram("niIvwFEPlLch", "eABC", _MATCHING, "pattern and files"),
    "git log": ReadOnlyProgram("pw", "nSG", _COMMITS, counts=True),
    "git ls-tree": ReadOnlyProgram("rdtl", long="name-only"),
    "git ls-files": ReadOnlyProgram("cdmo", long="cached modified others exclude-standard"),
    "git rev-parse": ReadOnlyProgram(long="show-toplevel abbrev-ref short verify is-inside-work-tree"),
    "git show": ReadOnlyProgram("psw", "U", _COMMITS),
    "git status": ReadOnlyProgram("sb", long="short branch porcelain untracked-files"),
}

FIND_SWITCHES = frozenset(("(", ")", "!", "-not", "-o", "-or", "-a", "-and", "-print", "-print0", "-prune", "-empty"))
FIND_VALUED = frozenset(
    ("-name", "-iname", "-path", "-ipath", "-regex", "-type", "-maxdepth", "-mindepth", "-size", "-mtime", "-mmin")
)
