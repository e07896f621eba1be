"""What Hotloop lacks for a step. It is collected, so that one exception can name all of it."""

import re
from collections import Counter
from dataclasses import dataclass

from ._native import Error


@dataclass(frozen=True)
class Problem:
    """One thing that is lacking, with the path of its module and the user's `file:line` where it has those."""

    what: str
    module: str = ""
    line: str = ""


class UnsupportedError(Error):
    """The step needs what Hotloop lacks. Nothing was trained; `problems` has each cause."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        # The layers of a model repeat one another's problems.
        modules = Counter((problem.what, problem.line) for problem in self.problems)
        lines = ["Hotloop cannot compile this step:"]
        for problem in self.problems:
            if count := modules.pop((problem.what, problem.line), 0):
                module = problem.module and f"in {problem.module}" + (f" and {count - 1} more" if count > 1 else "")
                place = ", ".join(filter(None, [module, problem.line]))
                lines.append(f"- {problem.what}" + (f" ({place})" if place else ""))
        return "\n".join(lines)


# A step can only report an index out of range. So each check on data has an index of its own, which it reads when it fails.
FIRST_CHECK = -16_000_001
CHECKS: dict[str, int] = {}


def index_of_check(failure: str) -> int:
    return CHECKS.setdefault(failure, FIRST_CHECK - len(CHECKS))


def name_failed_check(error: BaseException) -> None:
    """Rewords an error that reports a check's index."""
    if found := re.search(r"index (-\d+) ", str(error)):
        error.args = tuple(failure for failure, index in CHECKS.items() if index == int(found[1])) or error.args


class Lacking(Exception):
    """Raised for one operator, whose place the lowering adds."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Lacking(what)
