"""This process's place among those that a launcher started."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from polarkit.errors import UserError

# Read at the very start, since the launcher may be killed while the data loads.
LAUNCHER = os.getppid()
_ALONE = ContextVar("alone", default=False)
_FAILED = threading.Event()


def process_count() -> int:
    return 1 if _ALONE.get() else int(os.environ.get("WORLD_SIZE", "1"))


def is_main() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def launched_by_accelerate() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ


def orphaned() -> bool:
    """A launcher that is killed does not pass the signal on."""
    return launched_by_accelerate() and os.getppid() != LAUNCHER


def log_main(message: str) -> None:
    """Print once, and to stderr, because stdout may be carrying a table."""
    if is_main():
        print(message, file=sys.stderr, flush=True)


def use_all_cores(shared: bool = True) -> None:
    """Undo the single thread that launchers impose by default. For commands only, and before torch is imported.

    `shared` says that the other processes on this machine will work too.
    """
    if os.environ.get("OMP_NUM_THREADS") == "1" and (launched_by_accelerate() or process_count() > 1):
        del os.environ["OMP_NUM_THREADS"]
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if shared and neighbours > 1:
            os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // neighbours))


def init_distributed() -> Any:
    """Accelerate's process state. Without `cpu=True`, launched CPU processes would each believe they are alone."""
    # Imported once a group exists, this module would hold on to it for ever, in its default arguments.
    import torch.distributed.nn
    from accelerate import PartialState
    from accelerate.utils import parse_flag_from_env

    # Unlike Accelerator, PartialState overlooks the launcher's `use_cpu`.
    asked = parse_flag_from_env("ACCELERATE_USE_CPU")
    neighbours, cards = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if not asked and torch.cuda.is_available() and neighbours > cards:
        raise UserError(f"{neighbours} processes can't share {cards} GPU{'s' * (cards > 1)}. Lower --num_processes.")
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    state = PartialState(cpu=asked or (process_count() > 1 and not torch.cuda.is_available()))
    if process_count() > 1 and not joined:
        atexit.register(_leave_group, state)
    return state


def _leave_group(state: Any) -> None:
    """gloo's threads abort the process if they are still at work when the interpreter shuts down.

    NCCL would wait here for processes that are themselves waiting for this one, and the launcher would stop none.
    """
    if not (_FAILED.is_set() and state.backend == "nccl"):
        state.destroy_process_group()


@contextlib.contextmanager
def noting_failure() -> Iterator[None]:
    """For work that the processes share, in which one may fail alone."""
    try:
        yield
    except BaseException:
        _FAILED.set()
        raise


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """For work that the main process does by itself: meanwhile nothing waits for the others."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def shard_indices(count: int) -> np.ndarray:
    return np.arange(int(os.environ.get("RANK", "0")), count, process_count())


def gather_rows(own: np.ndarray) -> np.ndarray:
    """Every process's values for its `shard_indices`, back in order. Accelerate's loaders would repeat rows."""
    if process_count() == 1:
        return own
    from accelerate.utils import gather_object

    shares = gather_object([own])
    whole = np.empty((sum(map(len, shares)), *own.shape[1:]), own.dtype)
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole


def on_main(action: Callable[..., Any], *arguments: Any) -> Any:
    """Run in the main process alone. All get its result or its error, so that none is left waiting."""
    if process_count() == 1:
        return action(*arguments)
    from accelerate.utils import broadcast_object_list

    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = action(*arguments)
        except Exception as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return result
