"""Fit the logistic regression that gives a cell's confidence in inkfit.ocr.

    python -m scripts.fit_confidence DATA_DIRECTORY

DATA_DIRECTORY contains images of real handwritten numbers, dark on white, and a labels.csv with the
columns `file` and `text`. As many cells are cut from composed photos of mark sheets. The script
takes about a minute and prints the weights.
"""

import csv
import sys
from itertools import count
from pathlib import Path

import numpy as np

from inkfit.imaging.decode import decode_image
from inkfit.ocr.detection import detect_layout
from inkfit.ocr.readers.digit_shapes import rescore_digits
from inkfit.ocr.readers.hypotheses import read_hypotheses
from inkfit.ocr.readers.priors import ColumnPrior
from inkfit.ocr.recognition import compute_features, rank_texts
from testkit.sheets import compose_sheet


def load_real_samples(directory):
    with open(directory / "labels.csv", encoding="utf-8") as labels:
        for row in csv.DictReader(labels):
            blocks = detect_layout(decode_image(directory / row["file"]).pixels, 0).blocks
            if len(crops := [crop for block in blocks for crop in block.rows[0]]) == 1:
                yield crops[0], row["text"]


def compose_samples():
    for seed in count():
        height = 24 + 4 * (seed % 6)
        options = {"cell": (3 * height, height), "decimals": 0.4, "signs": 0.1, "across": 0.2}
        sheet = compose_sheet(seed, 14, 6, blur=0.9, jpeg=50, tilt=2, **options)
        for block in detect_layout(sheet.photo, 0).blocks:
            if np.shape(block.rows) == np.shape(sheet.grid):
                yield from zip(np.ravel(block.rows), np.ravel(sheet.grid), strict=True)


def main(directory):
    samples = list(load_real_samples(Path(directory)))
    samples += [sample for sample, _ in zip(compose_samples(), samples, strict=False)]
    crops, texts = zip(*(sample for sample in samples if sample[0].ink is not None), strict=True)
    hypotheses = rescore_digits(crops, read_hypotheses(crops, [True] * len(crops)))
    prior = ColumnPrior(ColumnPrior.fit(hypotheses).shares)
    best = [rank_texts(cell, prior)[0] for cell in hypotheses]
    features = np.array([compute_features(*pair) for pair in best])
    is_correct = np.array([hypothesis.text.replace(",", ".") for hypothesis, _ in best]) == texts
    weights = np.zeros(features.shape[1])
    for _ in range(30):  # Newton's method
        probabilities = 1 / (1 + np.exp(-features @ weights))
        hessian = (features.T * probabilities * (1 - probabilities)) @ features
        weights += np.linalg.solve(hessian, features.T @ (is_correct - probabilities))
    print(tuple(weights.round(2).tolist()), f"{is_correct.mean():.1%} of {len(texts)} are correct")


if __name__ == "__main__":
    main(*sys.argv[1:])
