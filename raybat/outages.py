"""Waiting out a short outage of an object store or a network disk."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable

from raybat.errors import RaybatError, brief

log = logging.getLogger(__name__)

RETRY_SECONDS = 60  # unless RAYBAT_RETRY_SECONDS says otherwise
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8
_PASSING_ERRNOS = {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Arrow raises a plain OSError, whose text alone tells the cause.
_PASSING_TEXT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT)"
    r"|HTTP status (408|429|5\d\d)|Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
)

# When each store went away. The calls that meet one outage share one wait, or a thousand files would each have theirs.
_away_since: dict[str, float] = {}


class Outage(OSError):
    """The storage stayed away for longer than is waited."""


def _patience() -> float:
    text = os.environ.get("RAYBAT_RETRY_SECONDS") or str(RETRY_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise RaybatError(f"RAYBAT_RETRY_SECONDS={brief(text)}: must be a number of seconds.")
    return float(text)


def patiently[Result](action: Callable[[], Result], store: str, file: str) -> Result:
    """Repeat `action`, which reads or writes `file` in `store`, while it fails in a way that may pass."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            result = action()
        except OSError as error:
            if error.errno not in _PASSING_ERRNOS and not _PASSING_TEXT.search(str(error)):
                raise
            cause, now = brief(error, 300), time.monotonic()
            if store not in _away_since:
                log.warning("%s cannot be reached, and is tried for %g s: %s", store, _patience(), cause)
            if (left := _away_since.setdefault(store, now) + _patience() - now) <= 0:
                raise Outage(f"{file} cannot be reached: {cause}") from None
            time.sleep(min(pause, left))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        else:
            _away_since.pop(store, None)
            return result
