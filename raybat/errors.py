"""The one exception that the command line shows without a traceback."""

import reprlib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class RaybatError(Exception):
    """Something that the user can mend. The message names the file or setting, and the cause."""


def brief(value: object, limit: int = 80) -> str:
    """A value, or another library's error, as it may stand in a message: one printable line, cut in its middle."""
    text = reprlib.repr(value) if isinstance(value, list | tuple | dict) else str(value)
    if isinstance(value, BaseException):
        text = text.strip().partition("\n")[0]
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]}...{text[-limit // 3 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def unknown(kind: str, name: str, known: Iterable[str]) -> RaybatError:
    """The error for a name outside a fixed set, with the likely spelling."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {brief(', '.join(names), 400)}."
    return RaybatError(f"Unknown {kind} '{brief(name)}'. {hint}")


def check_format(found: object, supported: int, where: object) -> None:
    """Refuse a store, run or model that this release cannot read whole."""
    if found not in range(1, supported + 1):
        raise RaybatError(
            f"{where} has format version {brief(found)}, and this raybat reads up to {supported}. Upgrade raybat."
        )


def check_same(before: Mapping[str, object], now: Mapping[str, object], what: str) -> None:
    """Refuse to go on with a store or a run that was begun in another way, and name each difference."""
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    if keys:
        changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in keys)
        raise RaybatError(f"{what} was begun with other settings: {changes}. Repeat those, or choose another --out.")
