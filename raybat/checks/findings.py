"""What a check finds."""

from collections.abc import Callable
from typing import NamedTuple

from raybat.errors import RaybatError, brief

OK, WARNING, FAILED = "ok", "warning", "FAILED"


class Finding(NamedTuple):
    """A warning limits or slows some work. A failure would stop a search, or make it wrong."""

    result: str  # OK, WARNING or FAILED
    detail: str
    remedy: str = ""


def attempt(check: Callable[[], Finding], remedy: str) -> Finding:
    """A check that raises has failed, and stops no other. raybat's own errors name their remedy themselves."""
    try:
        return check()
    except RaybatError as error:
        cause, _, own_remedy = str(error).partition(". ")
        return Finding(FAILED, cause, own_remedy or remedy)
    except Exception as error:  # drivers, compilers and stores share no base class
        return Finding(FAILED, f"{type(error).__name__}: {brief(error, 300)}", remedy)
