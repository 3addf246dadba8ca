"""The matplotlib style, the `Figure` class that keeps it, and the truncation of labels."""

import io
import os
import unicodedata
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import accumulate
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib import font_manager

from inkfit.io import StrPath, escape_control_characters, expand_path
from inkfit.output_paths import check_output_file, write_output_file
from inkfit.report.fonts import FONT_FILE

BLUE, RED, GRAY, TEXT_COLOR = "#2563c9", "#d03a2f", "#6b7280", "#1f2430"
PALETTE = (BLUE, "#e07b1a", "#1f9469", "#b04fc0", RED, "#0f9bb5", "#8a6d3b", GRAY)
_CREATOR = "inkfit.figures"  # in a saved figure's metadata

font_manager.fontManager.addfont(FONT_FILE)
_STYLE: Any = {
    "font.family": ["DejaVu Sans", "NanumGothic"],
    "font.size": 9,
    "text.parse_math": False,  # a class name may contain $
    "text.color": TEXT_COLOR,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": "#c3c8d1",
    "axes.labelcolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ebf0",
    "legend.frameon": False,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "savefig.dpi": 130,
    "svg.hashsalt": "inkfit",
}


def apply_style[**Parameters, Result](
    draw: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate `draw` to use inkfit's style without changing the user's rcParams."""

    @wraps(draw)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return wrapper


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that keeps its style when drawn later, and displays without pyplot."""

    @apply_style
    def savefig(self, fname: Any, **kwargs: Any) -> None:
        is_path = isinstance(fname, str | os.PathLike)
        super().savefig(expand_path(fname) if is_path else fname, **kwargs)

    def to_bytes(self, file_format: str, metadata: dict[str, str] | None = None) -> bytes:
        """Encode the figure in `file_format`: "png", "svg" or "pdf"."""
        buffer = io.BytesIO()
        self.savefig(buffer, format=file_format, metadata=metadata)
        return buffer.getvalue()

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the figure atomically, in the format of the extension of `path`."""
        path = check_figure_path(path, overwrite)
        write_output_file(path, self.to_bytes(path.suffix.lower()[1:], {"Creator": _CREATOR}))

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")


def check_figure_path(path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()) -> Path:
    """As `check_output_file`. A file that `Figure.save` wrote does not need `overwrite`."""
    # The creator field as PNG, PDF and SVG store it.
    signatures = [
        template.format(_CREATOR).encode()
        for template in ("tEXtCreator\0{}", "/Creator ({})", "<dc:title>{}</dc:title>")
    ]
    return check_output_file(
        path,
        overwrite,
        suffixes=(".png", ".svg", ".pdf"),
        inputs=inputs,
        is_regenerable=lambda content: any(signature in content for signature in signatures),
    )


def measure_text_width(text: str) -> int:
    """The width of `text` in columns. A Hangul or Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in text)


def truncate_name(name: str, max_width: int = 16) -> str:
    """Elide the middle of `name` to fit `max_width`, since numbered names differ at the end."""
    name = unicodedata.normalize("NFC", escape_control_characters(name))
    if measure_text_width(name) <= max_width:
        return name
    suffix = _take_prefix(name[::-1], max_width // 3)[::-1]
    return f"{_take_prefix(name, max_width - 1 - measure_text_width(suffix))}…{suffix}"


def _take_prefix(text: str, width: int) -> str:
    return text[: sum(total <= width for total in accumulate(map(measure_text_width, text)))]
