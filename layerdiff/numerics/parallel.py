"""Array work on all cores, within a memory budget. NumPy releases the interpreter lock, so threads suffice."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy  # noqa: F401  # which loads the BLAS that is limited here
from threadpoolctl import ThreadpoolController

from layerdiff.core.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_WORTH_A_THREAD = 1 << 20  # bytes; smaller work only fights over the lock
_MOST_THREADS = 16  # the most that has been measured; each thread holds a few tensors
# Found once, before any thread is at work: in threadpoolctl 3.6, the search deadlocks with another thread's import.
_BLAS = ThreadpoolController().select(user_api="blas")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(
    items: Sequence[Item],
    work: Callable[[Item], Result],
    cost: Callable[[Item], int],
    memory: int,
    progress: Progress,
    activity: str,
) -> list[Result]:
    """`work` on every item. The costs of the items in flight stay under `memory`, unless one alone is above it."""
    costs = [cost(item) for item in items]
    large = [index for index, nbytes in enumerate(costs) if nbytes >= _WORTH_A_THREAD]
    large.sort(key=lambda index: -costs[index])  # or the other cores would wait for a long one that started last
    results: dict[int, Result] = {}
    threads = min(cores(), _MOST_THREADS)
    if len(large) > 1 and threads > 1:
        running: dict[Future[Result], int] = {}

        def collect() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)] = future.result()
            progress(activity, len(results), len(items))

        pool = ThreadPoolExecutor(threads)
        try:
            with _BLAS.limit(limits=max(1, threads // len(large))):
                for index in large:
                    while running and (
                        len(running) > threads or sum(costs[i] for i in running.values()) + costs[index] > memory
                    ):
                        collect()
                    running[pool.submit(work, items[index])] = index
                while running:
                    collect()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    for index, item in enumerate(items):
        if index not in results:
            progress(activity, len(results), len(items))
            results[index] = work(item)
    return [results[index] for index in range(len(items))]
