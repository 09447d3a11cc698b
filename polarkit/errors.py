"""Mistakes that the user can mend."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Its message names the file, row or flag at fault, and the remedy."""


@contextlib.contextmanager
def os_errors_as_user_errors() -> Iterator[None]:
    """A missing file or a full disk is the user's to mend too, so a caller has one exception to catch."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(str(error)) from error
