"""Comb fields: an ID that is written one character to a box, and is one word."""

from collections import defaultdict

import numpy as np

from inkfit.ocr.layout import constants
from inkfit.ocr.layout.rules import Rule, Rules
from inkfit.ocr.layout.words import Line, Word, find_lines

_MIN_BOX_COUNT = 3
_MIN_COLUMN_COUNT = 6  # in a table, fewer narrow columns are more likely marks


def join_combs(words: list[Word], rules: Rules, height: float) -> tuple[list[Word], Rules]:
    """Merge the characters of each comb field, and remove the rules between them."""
    vertical = rules.vertical
    for teeth in _find_evenly_spaced(vertical, height):
        top, bottom = np.median([(tooth.start, tooth.end) for tooth in teeth], axis=0)
        left, right = teeth[0].position, teeth[-1].position
        # In a table, the field's sides are longer than its teeth: they enclose its heading.
        reach = 1.3 * np.diff([tooth.position for tooth in teeth]).max()
        sides = [
            rule.position
            for rule in vertical
            if rule.compute_overlap(top, bottom) > (bottom - top) / 2
            and rule.length > bottom - top + height
            and (0 < left - rule.position < reach or 0 < rule.position - right < reach)
        ]
        is_in_table = len(sides) == 2 and len(teeth) + 1 >= _MIN_COLUMN_COUNT
        if not (is_in_table or bottom - top < constants.MAX_BOX_SIDE * height):
            continue
        left, right = min([left, *sides]), max([right, *sides])
        inside = [word for word in words if left < word.x < right and top < word.y < bottom]
        lines = find_lines(inside, height)
        if lines and _has_single_characters(lines, len(teeth) + 1 if is_in_table else 0, height):
            words = [word for word in words if word not in inside] + list(
                map(_join_characters, lines)
            )
            vertical = [rule for rule in vertical if rule not in teeth]
    return words, Rules(rules.horizontal, vertical)


def _join_characters(line: Line) -> Word:
    """One word whose boxes touch, so that no later step splits it."""
    word = Word.merge(line)
    word.boxes[:-1, 2] = np.maximum(word.boxes[:-1, 2], word.boxes[1:, 0])
    return word


def _find_evenly_spaced(rules: list[Rule], height: float) -> list[list[Rule]]:
    """Runs of rules with the same extent, each at most a box's width from the next."""
    runs: dict[int, list[Rule]] = defaultdict(list)
    for index, rule in enumerate(rules):
        for key, (*_, last) in reversed(runs.items()):
            is_level = max(abs(last.start - rule.start), abs(last.end - rule.end)) < height
            max_width = min(1.35 * rule.length, constants.MAX_BOX_SIDE * height)
            if is_level and rule.position - last.position < max_width:
                index = key
                break
        runs[index].append(rule)
    return [run for run in runs.values() if len(run) > _MIN_BOX_COUNT]


def _has_single_characters(lines: list[Line], box_count: int, height: float) -> bool:
    """Whether most lines fill `box_count` boxes, and most words are one character."""
    words = [word for line in lines for word in line]
    is_full = [len(line) >= max(box_count, _MIN_BOX_COUNT) for line in lines]
    is_single = [
        word.width < constants.MAX_SYMBOL_WIDTH * max(word.height, height) for word in words
    ]
    is_connected = [not (word.gaps > 0).any() for word in words]
    return bool(np.mean(is_full) > 0.7 and np.mean(np.logical_and(is_single, is_connected)) > 0.75)
