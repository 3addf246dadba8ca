"""The thread pool, and the ONNX sessions that run on it.

ONNX Runtime, OpenCV and Pillow release the GIL, so threads use every core.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

import cv2

from inkfit.errors import ImageError
from inkfit.imaging.decode import ImageLike, read_encoded

if TYPE_CHECKING:
    from concurrent.futures import Future

_MAX_DECODE_WORKERS = 8
_MAX_CHUNK_IMAGES, _MAX_CHUNK_BYTES = 16, 200_000  # small images share one task


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_workers: int | None = None,
    tasks_per_worker: int = 8,
) -> Iterator[Result]:
    """`map` on threads, in order. `tasks_per_worker` bounds the pending tasks, and so the memory.

    `items` is consumed lazily, on the calling thread.
    """
    if isinstance(items, Sized) and len(items) < 2:
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    cpu_count = cv2.getNumberOfCPUs()
    worker_count = min(cpu_count, max_workers or cpu_count)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > tasks_per_worker * worker_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_images[Result](
    function: Callable[[ImageLike], Result], images: Iterable[ImageLike | ImageError]
) -> Iterator[Result | ImageError]:
    """`map_parallel` for images. An image that cannot be read yields its error as its result."""

    def process_chunk(chunk: list[ImageLike | ImageError]) -> list[Result | ImageError]:
        return [_catch_image_error(function, image) for image in chunk]

    chunks = _read_chunks(images)
    for results in map_parallel(process_chunk, chunks, _MAX_DECODE_WORKERS, tasks_per_worker=2):
        yield from results


def _read_chunks(
    images: Iterable[ImageLike | ImageError],
) -> Iterator[list[ImageLike | ImageError]]:
    """Read the files on one thread, because the members of an archive share a file position."""
    chunk: list[ImageLike | ImageError] = []
    byte_count = 0
    for image in images:
        content = _catch_image_error(read_encoded, image)
        chunk.append(content)
        byte_count += len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
        if len(chunk) == _MAX_CHUNK_IMAGES or byte_count > _MAX_CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    yield chunk


def _catch_image_error[Result](
    function: Callable[[ImageLike], Result], image: ImageLike | ImageError
) -> Result | ImageError:
    try:
        return image if isinstance(image, ImageError) else function(image)
    except ImageError as error:
        return error.with_traceback(None)  # its frames would keep the image in memory


def create_session(content: bytes, use_memory_arena: bool = True, is_parallel: bool = False) -> Any:
    """Load an ONNX model. The arena speeds up repeated runs, but grows with each new input size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = use_memory_arena
    # On small images, one thread per batch is faster.
    options.intra_op_num_threads = cv2.getNumberOfCPUs() if is_parallel else 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # An ONNX file may reference external weight files. None exist under the null device.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
