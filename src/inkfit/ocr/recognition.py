"""Text recognition: choose each crop's text and confidence, with its column as a prior."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from inkfit.imaging.parallel import map_parallel
from inkfit.imaging.segmentation import UNREADABLE_TEXT
from inkfit.ocr.document import Cell, Grid, Table, TextCrop
from inkfit.ocr.readers.alphabets import NUMBERS
from inkfit.ocr.readers.ctc import decode_greedy
from inkfit.ocr.readers.digit_shapes import rescore_digits
from inkfit.ocr.readers.hypotheses import Hypothesis, read_hypotheses, score_marks_and_hangul
from inkfit.ocr.readers.priors import KINDS, ColumnPrior
from inkfit.ocr.readers.recogniser import frame_crop, get_characters, recognize_lines

_UNSURE_THRESHOLD = 0.9
_MAX_AMBIGUOUS_CONFIDENCE = 0.5  # where the layout is ambiguous, or writing is crossed out
_MIN_ALTERNATIVE_PROBABILITY = 0.005
# Of `compute_features`. `python -m scripts.fit_confidence` gives them.
_CONFIDENCE_WEIGHTS = (-0.04, 0.67, 0.13)


def recognize_grid(grid: Grid, column_kinds: Mapping[int, str]) -> Table:
    """Recognize a table. `column_kinds` holds the user's kinds, by zero-based column index."""
    width, crops = len(grid[0]), [crop for row in grid for crop in row]
    kinds = [column_kinds.get(index % width, "numbers") for index in range(len(crops))]
    hypotheses = rescore_digits(
        crops, read_hypotheses(crops, [kind == "numbers" for kind in kinds])
    )
    header_prior = ColumnPrior.fit(hypotheses[:width])
    has_header = header_prior.shares[KINDS.index("text")] > 0.4
    body = hypotheses[width:] if has_header else hypotheses
    # A short or uniform column, such as one of only O, resembles the table's others.
    usual_shares = (ColumnPrior.fit(body).shares + ColumnPrior.fit([]).shares) / 2
    priors = [
        ColumnPrior.fit(body[i::width], usual_shares, column_kinds.get(i)) for i in range(width)
    ]
    all_priors = ([header_prior] * width if has_header else priors) + priors * (len(grid) - 1)
    cells = list(map(_build_cell, crops, hypotheses, all_priors))
    return [cells[start : start + width] for start in range(0, len(cells), width)]


def recognize_crops(crops: Sequence[TextCrop]) -> list[Cell]:
    """Recognize crops that are probably of one kind, such as a page's words."""
    hypotheses = rescore_digits(crops, read_hypotheses(crops, is_numeric=[False] * len(crops)))
    # They vary more than a column's cells, so the prior covers only their kinds.
    prior = ColumnPrior(ColumnPrior.fit(hypotheses).shares)
    return [_build_cell(crop, cell, prior) for crop, cell in zip(crops, hypotheses, strict=True)]


def score_legibility(crops: Sequence[TextCrop]) -> list[float]:
    """How much each crop resembles upright text, from 0 to 1."""

    def score_crop(crop: TextCrop) -> float:
        if crop.ink is None:
            return 0.0
        steps = recognize_lines([frame_crop(crop)])[0]
        text, probability = decode_greedy(steps, get_characters())
        is_word = text.isascii() and len(text) > 2
        text_score: float = probability ** (1 / len(text)) if is_word else 0.3 * probability
        number_score = min(sum(NUMBERS.decode(steps).values()), 1)
        return max(text_score, number_score, score_marks_and_hangul(crop.ink, crop.height))

    return list(map_parallel(score_crop, crops))


def rank_texts(
    hypotheses: Sequence[Hypothesis], prior: ColumnPrior
) -> list[tuple[Hypothesis, float]]:
    """Each distinct value's best hypothesis and its posterior, in descending order."""
    groups = defaultdict(list)
    for hypothesis in [*hypotheses, *prior.restore_separators(hypotheses)]:
        groups[hypothesis.text.replace(",", ".")].append((prior.score(hypothesis), hypothesis))
    total = sum(score for group in groups.values() for score, _ in group)
    ranked = [(max(group)[1], sum(s for s, _ in group) / total) for group in groups.values()]
    return sorted(ranked, key=lambda pair: -pair[1])


def compute_features(best: Hypothesis, posterior: float) -> list[float]:
    """A constant, the log odds against the other texts, and how well the readers support it."""
    return [1.0, math.log(posterior / (1 - posterior + 1e-4)), math.log(best.likelihood + 1e-6)]


def _build_cell(crop: TextCrop, hypotheses: Sequence[Hypothesis], prior: ColumnPrior) -> Cell:
    if crop.text is not None:
        return Cell(crop.text, 1.0, False, crop.box)
    if hypotheses:
        (best, posterior), *others = rank_texts(hypotheses, prior)
        features = compute_features(best, posterior)
        confidence = best.reliability / (1 + math.exp(-math.sumprod(features, _CONFIDENCE_WEIGHTS)))
    else:
        best, confidence, others = Hypothesis("", "text", 1), 1.0, []
    is_struck = best.kind == "struck" or (crop.is_struck and bool(hypotheses))
    if crop.is_ambiguous or is_struck or best.is_corrected:
        confidence = min(confidence, _MAX_AMBIGUOUS_CONFIDENCE)
    alternatives = tuple(
        (other.text, probability)
        for other, probability in others
        if probability > _MIN_ALTERNATIVE_PROBABILITY and other.text != UNREADABLE_TEXT
    )
    text, unsure = "" if is_struck else best.text, confidence < _UNSURE_THRESHOLD
    return Cell(text, round(confidence, 4), unsure, crop.box, alternatives=alternatives)
