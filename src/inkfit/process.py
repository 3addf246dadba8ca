"""Process-wide performance tuning. None of it changes a result."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# NumPy, OpenCV and ONNX Runtime release the GIL in every call. At the default interval of 5 ms,
# their callers would spend most of an import waiting to get it back.
_IMPORT_SWITCH_SECONDS = 1e-4


def limit_openmp_spinning() -> None:
    """Shorten the busy-waiting of torch's threads, which is very slow on a loaded machine.

    Call it before torch is imported.
    """
    with suppress(OSError):  # only Linux has the file, and the setting
        runnable_count = Path("/proc/loadavg").read_text().split()[3].partition("/")[0]
        if int(runnable_count) > 1:
            os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@contextmanager
def import_in_background(import_modules: Callable[[], object]) -> Iterator[None]:
    """Run slow imports on a thread, with the garbage collector paused: they create few cycles."""

    def run_imports() -> None:
        switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(_IMPORT_SWITCH_SECONDS)
        gc.disable()
        with suppress(Exception):  # the caller's own import raises it again
            import_modules()
        gc.freeze()
        gc.enable()
        sys.setswitchinterval(switch_seconds)

    thread = threading.Thread(target=run_imports)
    thread.start()
    try:
        yield
    finally:
        thread.join()  # an import interrupted by the exit would print a traceback


def raise_mmap_threshold() -> None:
    """Free one large block, so that glibc reuses smaller ones and steps cause no page faults."""
    bytes(31 << 20)


def skip_gc_at_exit() -> None:
    """Skip the garbage collector's final traversal of every imported object."""
    gc.freeze()
