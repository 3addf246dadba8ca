"""Plain-text tables for the terminal and for reprs, laid out by Rich."""

import io
from collections.abc import Sequence
from typing import Literal

from inkfit.io import escape_control_characters

_UNLIMITED_WIDTH = 1 << 30

# Rich strips trailing spaces before it aligns a line. Escaped text has no lone surrogates.
_SPACE_PLACEHOLDER = "\ud800"


def format_table(
    rows: Sequence[Sequence[str]], gap: int = 2, justify: Literal["left", "right"] = "right"
) -> str:
    """Align the first column left and the others by `justify`, with `gap` spaces between them.

    Cells are literal text: they are never parsed as markup, wrapped or truncated.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, columns = Table.grid(padding=(0, gap, 0, 0)), []
    for index, cells in enumerate(zip(*rows, strict=True)):
        table.add_column(justify=justify if index else "left", no_wrap=True)
        # One multi-line cell for each column renders far faster than one cell for each value.
        text = "\n".join(map(escape_control_characters, cells))
        columns.append(Text(text.replace(" ", _SPACE_PLACEHOLDER)))
    table.add_row(*columns)
    console = Console(file=io.StringIO(), width=_UNLIMITED_WIDTH, force_jupyter=False)
    lines = ("".join(s.text for s in line) for line in console.render_lines(table, pad=False))
    return "\n".join(line.replace(_SPACE_PLACEHOLDER, " ").rstrip() for line in lines)
