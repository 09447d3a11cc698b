"""Mistakes that the user can mend, and how a script ends on one."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")


class UserError(Exception):
    """Its message names the file, row or flag at fault, and the remedy."""


def without_traceback(main: Callable[P, None]) -> Callable[P, None]:
    """Make a script's `main` exit with one message when the fault is not polarkit's."""

    @functools.wraps(main)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        # Leaving by an exception lets half-written files be removed.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            main(*args, **kwargs)
        except BrokenPipeError:
            # A reader such as `head` has all that it wants. Python's own last flush must not complain either.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None
        except (UserError, OSError) as error:
            raise SystemExit(f"error: {error}") from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        finally:
            signal.signal(signal.SIGTERM, previous)

    return guarded
