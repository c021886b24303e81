"""Cases that compile side by side, in processes of their own, and are then timed one at a time on an idle GPU."""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Turn = contextlib.AbstractContextManager[Any]


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser.add_argument("--jobs", type=positive, default=1, help="cases that compile at once, and share GPU memory")


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """In a new process, a first call then finds nothing compiled."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(TRITON_CACHE_DIR=f"{empty}/triton", TORCHINDUCTOR_CACHE_DIR=f"{empty}/inductor")
        yield


def in_turns(
    work: Callable[..., Any], items: Sequence[Any], jobs: int, *, fresh: bool = False, turns: int = 1
) -> Iterator[Any]:
    """``work(item, turn=turn)`` for each item. Entering ``turn`` waits until no other is preparing or in its own.

    Each may take so many ``turns``, and all have had one before any has its next. With ``fresh``, no process takes two
    items. One that fails is reported and skipped, and ends the program at last.
    """
    context, failures = multiprocessing.get_context("spawn"), 0
    with context.Manager() as manager, contextlib.ExitStack() as pools:
        for first in range(0, len(items), jobs):
            if fresh or first == 0:
                pools.close()
                pool = pools.enter_context(concurrent.futures.ProcessPoolExecutor(jobs, context))
            batch = items[first : first + jobs]
            turn = _Turn(manager.Barrier(len(batch)), manager.Lock(), turns)
            futures = [pool.submit(_work, work, item, turn) for item in batch]
            concurrent.futures.wait(futures)
            for item, future in zip(batch, futures, strict=True):
                if (error := future.exception()) is None:
                    yield future.result()
                else:
                    failures += 1
                    print(f"{item} failed:", *traceback.format_exception(error), file=sys.stderr)
    if failures:
        sys.exit(f"{failures} of {len(items)} cases failed")


class _Turn:
    def __init__(self, barrier: Any, lock: Any, left: int) -> None:
        self._barrier, self._lock, self.left = barrier, lock, left

    def __enter__(self) -> None:
        self.left -= 1
        self._barrier.wait()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _work(work: Callable[..., Any], item: Any, turn: _Turn) -> Any:
    try:
        return work(item, turn=turn)
    finally:
        while turn.left:  # The others would wait for ever.
            with turn:
                pass
