"""This process's place among those that a launcher started."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Read at the very start, since the launcher may be killed while the data loads.
LAUNCHER = os.getppid()


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def launched_by_accelerate() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ


def orphaned() -> bool:
    """A launcher that is killed does not pass the signal on."""
    return launched_by_accelerate() and os.getppid() != LAUNCHER


def say(message: str) -> None:
    """Print once, and to stderr, because stdout may be carrying a table."""
    if is_main():
        print(message, file=sys.stderr, flush=True)


def use_all_cores() -> None:
    """Undo the single thread that launchers impose by default. It must run before torch is imported."""
    if os.environ.get("OMP_NUM_THREADS") == "1" and (launched_by_accelerate() or process_count() > 1):
        del os.environ["OMP_NUM_THREADS"]
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if neighbours > 1:
            os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // neighbours))


def join() -> Any:
    """Accelerate's process state. Without `cpu=True`, launched CPU processes would each believe they are alone."""
    # Imported once a group exists, this module would hold on to it for ever, in its default arguments.
    import torch.distributed.nn
    from accelerate import PartialState
    from accelerate.utils import parse_flag_from_env

    # Unlike Accelerator, PartialState overlooks the launcher's `use_cpu`.
    asked = parse_flag_from_env("ACCELERATE_USE_CPU")
    state = PartialState(cpu=asked or (process_count() > 1 and not torch.cuda.is_available()))
    if process_count() > 1:
        # The group's threads abort the process if they are still at work when the interpreter shuts down.
        atexit.register(state.destroy_process_group)
    return state


def go_alone() -> None:
    """Leave work that can't be shared to the main process."""
    if not is_main():
        raise SystemExit(0)
    # With a local rank and a GPU, Accelerate would wait for the others.
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"):
        os.environ.pop(name, None)


def own_rows(count: int) -> np.ndarray:
    return np.arange(int(os.environ.get("RANK", "0")), count, process_count())


def gather_rows(own: np.ndarray) -> np.ndarray:
    """Every process's values for its `own_rows`, back in order. Accelerate's loaders would repeat rows."""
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
