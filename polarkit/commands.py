"""What a command may do with its process, and a function that a program calls may not: handle signals, and exit."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from polarkit.errors import UserError, os_errors_as_user_errors

_IN_COMMAND = ContextVar("in_command", default=False)


def command[**P](main: Callable[P, None]) -> Callable[P, None]:
    """Make a script's `main` exit with one message, and no traceback, when the fault is not polarkit's."""

    @functools.wraps(main)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        token = _IN_COMMAND.set(True)
        try:
            # Leaving by an exception lets half-written files be removed.
            with _handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)), os_errors_as_user_errors():
                main(*args, **kwargs)
        except BrokenPipeError:
            # A reader such as `head` has all that it wants. Python's own last flush must not complain either.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None
        except UserError as error:
            raise SystemExit(f"error: {error}") from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        finally:
            _IN_COMMAND.reset(token)

    return guarded


def in_command() -> bool:
    return _IN_COMMAND.get()


@contextlib.contextmanager
def as_if_absent(package: str) -> Iterator[None]:
    """Meanwhile, a library that would import this package only to see whether it is there does not wait for it."""

    def find_spec(name: str, *_: object) -> None:
        if name == package:
            raise ModuleNotFoundError(name=name)

    finder: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@dataclass
class StopRequest:
    """The number of the signal that has asked this process to stop, or 0."""

    signal: int = 0


@contextlib.contextmanager
def deferred_signals(second_interrupt_stops: bool) -> Iterator[StopRequest]:
    """In a command, SIGTERM and Ctrl-C are only noted meanwhile, so that the caller can save before it stops."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if second_interrupt_stops and request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    with contextlib.ExitStack() as handlers:
        if in_command():
            handlers.enter_context(_handling(signal.SIGTERM, note))
            handlers.enter_context(_handling(signal.SIGINT, note))
        yield request


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, Any], Any]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
