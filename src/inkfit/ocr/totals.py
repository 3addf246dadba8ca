"""Finding the columns of a matrix that are totals of others. Transpose it to find rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import comb, log

import numpy as np

from inkfit.imaging.ops import Array

# These keep the time linear. A longer run starts in the first columns or after another total.
_MAX_RUN_LENGTH, _MAX_GAP, _MAX_LEADING_COLUMNS = 64, 8, 4

# The probability that a total holds by coincidence: if its heading announces it, and otherwise
# summed over all the runs that are tried.
_MAX_LABELLED_P_VALUE, _MAX_P_VALUE = 0.2, 0.001


@dataclass(frozen=True)
class Total:
    index: int
    term_indices: list[int]  # a contiguous run, without the subtotals in it


def find_totals(values: Array, is_number: Array, is_labelled: Array) -> list[Total]:
    """The totals that hold in most rows, after their terms or before them.

    `values` is int64 (rows, columns), and 0 where `is_number` is false. `is_labelled` has shape
    (columns,), and marks a heading such as Total.
    """
    totals = list(_scan_columns(values, is_number, is_labelled))
    last_index, is_candidate = values.shape[1] - 1, is_number.copy()
    is_candidate[:, [total.index for total in totals]] = False
    return totals + [
        Total(last_index - total.index, [last_index - index for index in total.term_indices])
        for total in _scan_columns(values[:, ::-1], is_candidate[:, ::-1], is_labelled[::-1])
    ]


def _scan_columns(values: Array, is_number: Array, is_labelled: Array) -> Iterator[Total]:
    """Yield the totals that follow their terms."""
    row_count, column_count = values.shape
    prefix_sums = np.zeros((column_count + 1, row_count), np.int64)
    total_indices: set[int] = set()
    section_start = 0
    for index, column in enumerate(values.T):
        # In descending order, so that a tie goes to the nearest and shortest run.
        ends = np.arange(index, max(index - _MAX_GAP, 1), -1)
        starts = np.arange(index - 2, max(index - _MAX_RUN_LENGTH, -1), -1)
        if index >= _MAX_RUN_LENGTH:
            starts = np.r_[starts, section_start, np.arange(_MAX_LEADING_COLUMNS)[::-1]]
        rows = np.flatnonzero(is_number[:, index] & (column != 0))
        if len(ends) and len(rows):
            targets = prefix_sums[ends][:, None, rows] - column[rows]
            match_counts = (targets == prefix_sums[starts][:, rows]).sum(axis=2)  # (ends, starts)
            match_counts[ends[:, None] < starts + 2] = 0
            end, start = divmod(int(match_counts.argmax()), len(starts))
            limit = _MAX_P_VALUE / (match_counts.size * column_count)
            if 2 * match_counts[end, start] >= len(rows) + (not is_labelled[index]):
                terms = [i for i in range(starts[start], ends[end]) if i not in total_indices]
                log_p_value = _compute_log_p_value(values[np.ix_(rows, terms)], column[rows])
                if log_p_value < log(_MAX_LABELLED_P_VALUE if is_labelled[index] else limit):
                    total_indices.add(index)
                    section_start = index + 1
                    yield Total(index, terms)
        # A grand total is the sum of the same terms as its subtotals, which must not count again.
        prefix_sums[index + 1] = prefix_sums[index] + (0 if index in total_indices else column)


def _compute_log_p_value(terms: Array, totals: Array) -> float:
    """Estimate how probably unrelated `terms` (rows, terms) give `totals` (rows,) this often."""
    is_match = terms.sum(axis=1) == totals
    is_evidence = is_match & (np.count_nonzero(terms, axis=1) > 1)  # one term is only a copy
    match_count, failure_count = int(is_evidence.sum()), int((~is_match).sum())
    if match_count < max(failure_count, 1):
        return 0.0
    # In units of the row's greatest common divisor, 100 + 200 = 300 is as weak as 1 + 2 = 3.
    sizes = (abs(totals[is_evidence]) // np.gcd.reduce(terms[is_evidence], axis=1)).tolist()
    counts = Counter(sizes)  # a total that most rows share is no surprise either
    return log(comb(match_count + failure_count, match_count)) + sum(
        log(max(2 / (size + 2), (counts[size] - 1) / max(match_count - 1, 1))) for size in sizes
    )
