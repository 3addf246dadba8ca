"""inkfit's own CTC models of a line of ink. `python -m scripts.line_models` trains them.

The cell model reads numbers and marks, and names the kind of any other writing. The Hangul model
spells Korean in jamo.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from inkfit.imaging.ops import Array, resize_image
from inkfit.imaging.parallel import create_session

HEIGHT, STEP = 32, 4  # pixels of a model's input, and of one step along it
_INK_HEIGHT, _MARGIN, _MAX_WIDTH = 27, 6, 1600

# Tokens of the cell model, each for a whole run of writing.
STRUCK, LETTERS, HANGUL = "#", "a", "가"

# The initial consonants, the vowels and the final consonants of NFD.
_JAMO = "".join(map(chr, [*range(0x1100, 0x1113), *range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]))


@dataclass(frozen=True)
class LineModel:
    path: Path
    alphabet: str  # output 0 is CTC's blank, and output i is alphabet[i - 1]

    def predict(self, ink: Array, text_height: float) -> Array:
        """The probabilities at each step: (steps, 1 + len(alphabet))."""
        batch = frame_line(ink, text_height)[None, None].astype(np.float32) / 255
        probabilities: Array = self._session.run(None, {"ink": batch})[0][0]
        return probabilities

    @cached_property
    def _session(self) -> Any:
        return create_session(self.path.read_bytes())


CELL_MODEL = LineModel(
    Path(__file__).with_name("cells.onnx"), f"0123456789.,-+/%½:X△✓{STRUCK}{LETTERS}{HANGUL}"
)
HANGUL_MODEL = LineModel(
    Path(__file__).with_name("hangul.onnx"),
    f"{_JAMO}0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ .,-/:()[]*%₩",
)


def frame_line(ink: Array, text_height: float) -> Array:
    """Scale cropped ink to a model's input: uint8 (HEIGHT, W). A dash or a point stays small."""
    scale = _INK_HEIGHT / max(len(ink), 0.7 * text_height)
    height, width = (max(round(side * scale), 1) for side in ink.shape)
    ink = resize_image(ink, height, width := min(width, _MAX_WIDTH))
    top, right = (HEIGHT - height) // 2, _MARGIN + -(width + 2 * _MARGIN) % STEP
    return np.pad(ink, ((top, HEIGHT - height - top), (_MARGIN, right)))
