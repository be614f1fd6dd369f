"""Thread and process pools for CPU-bound work such as decoding and resizing."""

import functools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_MAX_WORKERS = 16  # more threads only contend for the GIL
_IDLE_TIMEOUT_SECONDS = 10
_POOL_CREATION_LOCK = threading.Lock()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None, max_pending: int = 0
) -> Iterator[Result]:
    """Apply `function`, which should release the GIL, to `items` in a thread pool, and yield the results in order.

    Args:
        threads: The number of threads. The default is the CPU count, up to 16.
        max_pending: The number of items to prefetch, for `items` that can stall. It is at least twice `threads`.
    """
    if not threads:
        threads = _get_worker_count()
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > max(2 * threads, max_pending):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def run_in_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a module-level `function` with `arguments` in a worker process, and return its result.

    It blocks, so call it from several threads for parallelism. The worker uses the caller's working directory and
    environment. Unlike a `multiprocessing` worker, it never imports the user's main script. In a daemonic process, such
    as a `DataLoader` worker, `function` is called directly instead.
    """
    if multiprocessing.current_process().daemon:  # a daemonic process cannot have children
        return function(*arguments)
    with _POOL_CREATION_LOCK:
        pool = _get_process_pool(os.getpid())
    try:
        return pool.submit(_call_in_environment, Path.cwd(), dict(os.environ), function, *arguments).result()
    except BrokenExecutor:
        _get_process_pool.cache_clear()  # a broken pool rejects every later call
        raise


def _call_in_environment[Result](
    working_directory: Path, environment: dict[str, str], function: Callable[..., Result], *arguments: Any
) -> Result:
    """Set `working_directory` and `environment`, which can change during a worker's lifetime, and call `function`."""
    os.chdir(working_directory)
    if dict(os.environ) != environment:
        os.environ.clear()
        os.environ.update(environment)
    return function(*arguments)


@functools.cache
def _get_process_pool(process_id: int) -> Any:
    """Return the process pool of the calling process. `process_id` keys the cache, so that a fork gets a new pool.

    It is not joblib's global pool, whose other users expect to have configured it.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(_get_worker_count(), timeout=_IDLE_TIMEOUT_SECONDS)


def _get_worker_count() -> int:
    """Return the CPU count, at most `_MAX_WORKERS`."""
    return min(os.cpu_count() or 1, _MAX_WORKERS)
