"""Scoring on a CPU with one batch on each core. Threads that share a batch wait for each other at every step."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from joblib import cpu_count


def core_count() -> int:
    """OMP_NUM_THREADS is how users and launchers limit torch, so it holds here too."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else cpu_count()


def in_streams[Batch, Output](
    run: Callable[[Batch], Output], batches: Iterable[Batch], streams: int, begin: Callable[[], None] | None = None
) -> list[Output]:
    """Each batch's output, in order. Each stream's thread first calls `begin`."""
    outputs: list[Future[Output]] = []
    with ThreadPoolExecutor(streams, initializer=begin) as threads:
        for batch in batches:
            outputs.append(threads.submit(run, batch))
            # Few batches wait, so progress is true, and Ctrl-C or an error soon ends the work.
            if len(outputs) >= 2 * streams:
                outputs[-2 * streams].result()
    return [output.result() for output in outputs]
