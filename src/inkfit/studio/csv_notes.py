"""What a CSV download omits, which the Read page lists after it."""

from collections.abc import Iterator, Sequence

from inkfit.i18n import Message
from inkfit.ocr.document import Document
from inkfit.ocr.spreadsheet import build_line_rows, find_unsure_cells


def describe_csv_omissions(documents: Sequence[Document]) -> Iterator[Message]:
    if addresses := [address for _, address, _ in find_unsure_cells(documents)]:
        yield Message("studio.csv.unsure_cells", count=len(addresses), addresses=addresses)
    if lines := [f"“{row.cells[0].text}”" for row in build_line_rows(documents)]:
        yield Message("studio.csv.lines", count=len(lines), lines=lines)
    if warning_count := sum(len(document.warnings) for document in documents):
        yield Message("studio.csv.warnings", count=warning_count)
