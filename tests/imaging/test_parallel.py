"""The thread pool keeps the order, bounds its read-ahead and isolates unreadable images."""

from itertools import count

import numpy as np

from inkfit.errors import ImageError
from inkfit.imaging.decode import decode_image
from inkfit.imaging.parallel import map_images, map_parallel


def test_results_are_ordered_and_read_ahead_is_bounded():
    items = count()
    results = map_parallel(str, items, max_workers=2, tasks_per_worker=3)
    assert [next(results) for _ in range(50)] == list(map(str, range(50)))
    results.close()
    assert next(items) <= 50 + 2 * 3


def test_an_unreadable_image_yields_its_error():
    images = [np.full((4, 4), value, np.uint8) for value in range(40)]
    *decoded, corrupt, missing = map_images(decode_image, [*images, b"text", "missing.png"])
    assert [image.pixels[0, 0] for image in decoded] == list(range(40))
    assert isinstance(corrupt, ImageError) and isinstance(missing, ImageError)
