"""Faults of the Hugging Face Hub, from any of its clients: which to wait out, and what to tell the user of the rest."""

import contextlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from time import sleep, time

from polarkit.errors import UserError

log = logging.getLogger(__name__)

# Seconds before each new attempt, where the Hub does not say. A rate limit's add up to its window of five minutes.
RETRY_WAITS = (1, 4, 10)
RATE_LIMIT_WAITS = (20, 80, 200)
# Some limits last an hour or a day, which a command should not sit out.
LONGEST_WAIT = 600
LOGIN = "log in with `hf auth login` or set HF_TOKEN"
# hf_xet raises built-in errors, which only their text tells from others.
XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})[^)]*\)(?:, domain: (\S+))?")
XET_CONNECTION = re.compile(r"^(Network error|Timeout): |Request middleware error: |error decoding response body")
# The client raises these as plain ValueErrors.
REFUSED_UPLOAD = re.compile(r"^LFS batch API returned errors|is a Xet V2 repository")


@dataclass(frozen=True)
class Refusal:
    """An answer with an error status: the server's own words, and the seconds that it asks to wait."""

    status: int
    words: str = ""
    wait: int | None = None


class NotJson(Exception):
    """A gateway's or a proxy's web page. The client parses some answers first, so their status is lost."""


def retrying[T](action: Callable[[], T]) -> T:
    """Repeat an action after a rate limit, a server fault or a broken connection. The client does so for few."""
    for attempt in range(len(RETRY_WAITS)):
        try:
            return _attempt(action)
        except Exception as error:
            reason, wait = _reason_to_wait(error, attempt)
            if not reason or wait > LONGEST_WAIT:
                raise
        log.warning(
            "note: %s. Trying again in %s (retry %d of %d).", reason, _span(wait), attempt + 1, len(RETRY_WAITS)
        )
        sleep(wait)
    return _attempt(action)


def _attempt[T](action: Callable[[], T]) -> T:
    try:
        return action()
    except json.JSONDecodeError as error:
        raise NotJson from error


@contextlib.contextmanager
def hub_errors(ref: str, then: str = "") -> Iterator[None]:
    """Turn a fault of the Hub into one message, however the libraries in between have wrapped it."""
    # Every use of the Hub passes through here.
    _turn_off_telemetry()
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # The innermost cause says most.
        message = next(filter(None, (_explain(cause, ref) for cause in reversed(_causes(error)))), None)
        if message is None:
            raise
        raise UserError(f"{message} {then}".strip()) from None


def _turn_off_telemetry() -> None:
    from huggingface_hub import constants

    # hf_xet reads the variable when it starts. huggingface_hub has read it already, on import.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _reason_to_wait(error: BaseException, attempt: int) -> tuple[str | None, int]:
    if isinstance(error, NotJson):
        return "a web page came in place of the Hub's answer", RETRY_WAITS[attempt]
    for cause in _causes(error):
        refusal = _refusal(cause)
        if refusal and refusal.status == 429:
            return "the Hub's rate limit is reached", refusal.wait or RATE_LIMIT_WAITS[attempt]
        if refusal and refusal.status >= 500:
            return f"the Hub answered {refusal.status}", refusal.wait or RETRY_WAITS[attempt]
        if not refusal and _broke_off(cause):
            return "the connection to the Hub broke", RETRY_WAITS[attempt]
    return None, 0


def _broke_off(error: BaseException) -> bool:
    from huggingface_hub.errors import HTTPError

    # With no connection at all, the user is offline and should hear so at once. Xet starts only once there was one.
    if isinstance(error, HTTPError):
        return type(error).__name__ in ("RemoteProtocolError", "ReadError", "WriteError")
    return bool(XET_CONNECTION.search(str(error)))


def _refusal(error: BaseException) -> Refusal | None:
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        words = " ".join((error.server_message or "").split())
        return Refusal(error.response.status_code, words, _asked_wait(error.response.headers))
    if found := XET_STATUS.search(str(error)):
        return _asked_again(found[2] or "") or Refusal(int(found[1]))
    return None


def _asked_again(url: str) -> Refusal | None:
    """hf_xet drops an answer's words and headers. A request for its token changes nothing, so it can be repeated."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.errors import HTTPError
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    # The user's token goes to the Hub alone, and never to the storage servers.
    if not url.startswith(f"{constants.ENDPOINT}/api/"):
        return None
    try:
        answer = get_session().get(url, headers=build_hf_headers(), timeout=constants.DEFAULT_REQUEST_TIMEOUT)
        hf_raise_for_status(answer)
    except HTTPError as error:
        return _refusal(error)
    return None


def _asked_wait(headers: Mapping[str, str]) -> int | None:
    """With a second added, since the headers round down."""
    from huggingface_hub.utils import parse_ratelimit_headers

    # Every answer has this header, so it is the reason only when no request is left.
    limit = parse_ratelimit_headers(headers)
    waits = [limit.reset_in_seconds] if limit and not limit.remaining else []
    after = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        waits.append(int(after) if after.isdigit() else int(parsedate_to_datetime(after).timestamp() - time()))
    return max(0, *waits) + 1 if waits else None


def _span(seconds: int) -> str:
    return f"{seconds} s" if seconds <= LONGEST_WAIT else f"{math.ceil(seconds / 60)} minutes"


def _explain(error: BaseException, ref: str) -> str | None:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return f"{ref} is neither a folder nor a valid Hub id. {error}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{ref} names a revision that the Hub does not have. Use a branch, a tag or a commit of that repo."
    if isinstance(error, errors.GatedRepoError):
        return f"{ref} is gated. Accept its terms on its Hub page, and {LOGIN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{ref} is neither a local path nor a Hub repo that you can see. Check the name. If it is private, {LOGIN}."
        )
    if isinstance(error, NotJson):
        return (
            f"A web page came in place of the Hub's answer for {ref}. Try again later. If it lasts, check HF_ENDPOINT, "
            "and whether a proxy or a network's login page is in the way."
        )
    if refusal := _refusal(error):
        words = f": {refusal.words.rstrip('.')}" if refusal.words else ""
        return f"The Hub answered {refusal.status} for {ref}{words}. {_remedy(refusal)}".strip()
    if isinstance(error, ValueError) and REFUSED_UPLOAD.search(str(error)):
        return f"The Hub refused the files of {ref}. {' '.join(str(error).split()).rstrip('.')}."
    # httpx's own status error is the cause of each HfHubHTTPError, and says less.
    if (isinstance(error, errors.HTTPError) and not hasattr(error, "response")) or _broke_off(error):
        # hf_xet's text holds a URL, which may be signed.
        cause = re.sub(r"\?[^\s)]+", "", str(error))
        return f"The connection to the Hub failed for {ref} ({cause}). Check the network and try again."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{ref} needs the Hub, and HF_HUB_OFFLINE is set. Check the name, or unset that."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{ref} is neither a local path nor in the cache, and the Hub is out of reach. Is HF_HUB_OFFLINE set?"
    return None


def _remedy(refusal: Refusal) -> str:
    again = f"Try again in {_span(refusal.wait)}." if refusal.wait else "Try again later."
    if refusal.status >= 500:
        return f"The fault is on its side. {again}"
    remedies = {
        401: f"It did not accept your token: {LOGIN}.",
        403: (
            "Either the account has reached a limit, such as its quota of private storage, or your token lacks the "
            "permission. Check the account's storage, the user name, and the token's access to that repo."
        ),
        412: "Someone else pushed to it at the same moment.",
        429: f"You have reached its rate limit. {again}",
    }
    return remedies.get(refusal.status, "")
