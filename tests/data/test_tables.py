"""Interpreting tables, and the errors for ambiguous or invalid ones."""

import io
import json
import logging
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import inkfit
from inkfit import limits
from inkfit.api.predict import find_id_heading, predict_table
from inkfit.data.archives import list_entries
from inkfit.data.formats.label_list import read_label_tables
from inkfit.data.formats.table_layout import is_file_list
from inkfit.data.formats.tabular import convert_to_pixels
from inkfit.data.loading import reload_data
from inkfit.errors import DataError
from inkfit.io import detect_encoding, read_sample
from testkit.drawings import draw_symbol
from testkit.files import encode_image, write_file

ROWS = np.arange(60)

A, B = np.random.default_rng(0).normal(size=(2, 60)).round(2)

SHUFFLED = np.random.default_rng(0).permutation(60)

WORDS = np.where(ROWS < 30, "up", "down")

PNG = encode_image(draw_symbol("7"))


def write_table(columns, name="t.csv", delimiter=",", encoding="utf-8", header=True):
    rows = list(zip(*columns.values(), strict=True))
    rows = [columns, *rows] if header else rows
    return write_file(
        name, "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode(encoding)
    )


def write_workbook(name, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return write_file(name, file.getvalue())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp949"])
@pytest.mark.parametrize("text", ["가", "똠/뷁.png", "키;몸무게\n" + "1,2;-3\n" * 999])
def test_encoding_of_short_and_numeric_text_is_detected(text, encoding):
    content = text.encode(encoding)
    assert content.decode(detect_encoding(content)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp949"])
@pytest.mark.parametrize("start", ["", "1", "12", "1,2\n" * 50_000], ids=len)
def test_sample_includes_complete_hangul_characters(start, encoding):
    text = start + "세모네모동그라미\n" * 20_000
    content = text.encode(encoding)
    assert content.decode(detect_encoding(read_sample(io.BytesIO(content)))) == text


def test_other_encodings_must_be_specified():
    path = write_table({"a": A, "label": np.where(ROWS % 2, "café", "thé")}, encoding="cp1252")
    with pytest.raises(DataError, match="--encoding"):
        inkfit.load_data(path)
    assert inkfit.load_data(path, encoding="cp1252").classes == ("café", "thé")


IDS = {
    "sample_id": ROWS + 1,
    "PassengerId": SHUFFLED * 97,
    "specimen": SHUFFLED,
    "ticket": 500 + 7 * ROWS,
    "pupil": 20_240_001 + ROWS,
    "No": ROWS % 30 + 1,
    "who": [f"p{n}" for n in ROWS],
}


@pytest.mark.parametrize("heading", IDS)
def test_row_id_is_ignored_and_reported(heading, caplog):
    dataset = inkfit.load_data(write_table({heading: IDS[heading], "a": A, "b": B, "label": WORDS}))
    assert dataset.features == ("a", "b")
    assert dataset.train.array == pytest.approx(np.c_[A, B])
    assert f"The label is 'label'. Ignored columns: {heading!r}" in caplog.text


@pytest.mark.parametrize(
    ("heading", "values"), [("NO", A), ("NO", SHUFFLED % 17), ("ID", A), ("age", ROWS + 20)]
)
def test_measurement_is_not_an_id(heading, values):
    dataset = inkfit.load_data(write_table({heading: values, "b": B, "label": WORDS}))
    assert dataset.train.array[:, 0] == pytest.approx(values)


def test_training_table_determines_the_id_column():
    write_table({"a": A, "specimen": ROWS, "label": WORDS}, "data/train.csv")
    write_table({"a": A[:2], "specimen": [70, 99], "label": WORDS[:2]}, "data/test.csv")
    assert inkfit.load_data("data").test.array == pytest.approx(A[:2, None])


@pytest.mark.parametrize(
    "columns",
    [
        {"x": A, "y": ROWS % 7},
        {"category": ROWS % 3, "a": A},
        {"name": IDS["who"], "a": A},
        {"sex": np.where(ROWS % 3, "f", "m"), "a": A},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_ambiguous_label_column_is_rejected(columns):
    with pytest.raises(DataError, match="--label-column"):
        inkfit.load_data(write_table(columns | {"bought": ROWS % 2}))


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"x1": A, "x2": B, "y": ROWS % 2}, "y"),
        ({"class": ROWS % 2, "a": A, "b": B}, "class"),
        ({"category": ROWS % 3, "a": A, "target": ROWS % 2}, "target"),
        ({"name": IDS["who"], "a": A, "trend": WORDS}, "trend"),
    ],
)
def test_label_column_is_detected_and_reported(columns, label, caplog):
    caplog.set_level(logging.INFO, "inkfit")
    dataset = inkfit.load_data(write_table(columns))
    assert [dataset.classes[i] for i in dataset.train.labels] == list(map(str, columns[label]))
    assert f"The label is {label!r}" in caplog.text


@pytest.mark.parametrize(
    "target", [A, SHUFFLED * 1000 + 500, [f"${n}" for n in ROWS], 20 + ROWS**2 // 130]
)
def test_regression_target_is_rejected(target):
    with pytest.raises(DataError, match="regression"):
        inkfit.load_data(write_table({"b": B, "target": target}))


def test_ignored_column_and_singleton_label_are_reported(caplog):
    labels = [*WORDS[:-1], "dwon"]
    dataset = inkfit.load_data(write_table({"a": A, "label": labels, "note": ["checked"] * 60}))
    assert dataset.features == ("a",)
    assert "Ignored columns: 'note'" in caplog.text
    assert "only one row is labelled 'dwon'" in caplog.text


def test_a_few_fractions_are_classes():
    assert inkfit.load_data(write_table({"b": B, "label": ROWS % 2 + 0.5})).classes == (
        "0.5",
        "1.5",
    )


@pytest.mark.parametrize(("count", "header"), [(64, True), (100, True), (64, False)])
def test_survey_is_not_an_image(count, header):
    predictions = np.random.default_rng(0).integers(1, 6, (count, 60))
    columns = {f"q{n}": column for n, column in enumerate(predictions)} | {"label": WORDS}
    assert np.array_equal(
        inkfit.load_data(write_table(columns, header=header)).train.array, predictions.T
    )


@pytest.mark.parametrize("heading", ["label", "trend"])
def test_years_can_be_headings(heading):
    dataset = inkfit.load_data(write_table({heading: WORDS, 2019: A, 2020: B, 2021: A, 2022: B}))
    assert (dataset.classes, len(dataset.train)) == (("down", "up"), 60)
    assert dataset.features == ("2019", "2020", "2021", "2022")


def test_a_first_row_with_words_can_be_data():
    columns = {"who": IDS["who"], "a": A, "b": B, "label": WORDS}
    assert inkfit.load_data(write_table(columns, header=False)).train.array == pytest.approx(
        np.c_[A, B]
    )


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        ("\t", ["1,487", "0.5"], [1487, 0.5]),
        ("\t", ["1,487", "1,234,567"], [1487, 1234567]),
        (",", ['"1,487"', "778"], [1487, 778]),
        (",", ['"1,487"', '"0,5"'], [1.487, 0.5]),
        (";", ["1.487", "1.234,5"], [1487, 1234.5]),
        (";", ["1 487", "2,25"], [1487, 2.25]),
        (";", ["1.487", "2.125"], [1.487, 2.125]),
    ],
)
def test_other_cells_disambiguate_separators(delimiter, cells, expected):
    path = write_table({"price": cells, "label": "ab"}, delimiter=delimiter)
    assert inkfit.load_data(path).train.array[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize(("delimiter", "cell"), [("\t", "1,487"), (";", "1.487")])
def test_ambiguous_separator_is_rejected(delimiter, cell):
    with pytest.raises(DataError, match=r"line 3, column 1: .* could be 1\.487 or 1487"):
        inkfit.load_data(write_table({"price": ["778", cell], "label": "ab"}, delimiter=delimiter))


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [("1,487", "point", 1487), ("1,487", "comma", 1.487), ("1.487", "comma", 1487)],
)
def test_decimal_separator_can_be_specified(cell, decimal, value):
    path = write_table({"price": ["778", cell], "label": "ab"}, delimiter=";")
    dataset = inkfit.load_data(path, decimal=decimal)
    reloaded = reload_data(dataset.source, dataset.options)
    assert reloaded.train.array[:, 0] == pytest.approx([778, value])


@pytest.mark.parametrize("ids", [37 + ROWS, 500 + ROWS**2, 9000 - 13 * ROWS, (ROWS + 30) % 60 * 9])
def test_an_id_is_found_in_any_column(ids):
    assert inkfit.load_data(write_table({"a": A, "ref": ids, "label": WORDS})).features == ("a",)
    assert (
        len(inkfit.load_data(write_table({"a": A, "mass (g)": ids, "label": WORDS})).features) == 2
    )


@pytest.mark.parametrize("end", [",3.5,Total", "합계,3.5,\n평균,0.1,", "Grand Total,3.5,"])
def test_summary_rows_are_skipped(end):
    path = write_table({"id": ROWS, "total": A, "label": WORDS})
    dataset = inkfit.load_data(write_file("t.csv", Path(path).read_bytes() + end.encode()))
    assert dataset.classes == ("down", "up")
    assert dataset.train.array[:, 0] == pytest.approx(A)


def test_average_can_be_a_class():
    path = write_table({"a": A, "label": np.where(ROWS % 2, "average", "good")})
    assert inkfit.load_data(path).count_by_class().tolist() == [30, 30]


def test_a_test_table_may_order_its_columns_otherwise():
    write_table({"a": A, "day": ["2024-01-05"] * 60, "b": B, "label": WORDS}, "data/train.csv")
    write_table({"label": WORDS, "b": B, "a": A}, "data/test.csv")
    assert inkfit.load_data("data").test.array == pytest.approx(np.c_[A, B])


def test_years_in_any_order_are_headings():
    dataset = inkfit.load_data(write_table({2020: A, 2018: B, 2019: A, 2017: B, "trend": WORDS}))
    assert dataset.features == ("2020", "2018", "2019", "2017")


@pytest.mark.parametrize("prefix", ["", "data/images/", "C:\\me\\images\\"])
def test_a_list_may_have_row_numbers_long_paths_and_subsets(prefix):
    for number in range(4):
        write_file(f"data/images/{number}.png", PNG)
    files = [f"{prefix}{number}.png" for number in (3, 2, 1, 0)]
    subsets = ["test", "train", "train", "train"]
    write_table({"id": range(4), "file": files, "kind": "aabb", "subset": subsets}, "data/list.csv")
    dataset = inkfit.load_data("data")
    assert (dataset.train.labels.tolist(), list(dataset.test.names)) == (
        [1, 1, 0],
        ["images/3.png"],
    )


def test_a_workbook_is_a_table():
    rows = [["Fruit"], [], ["길이", "price", "label"], [1.487, 1487, "배"], [2, 778, "a, b"]]
    dataset = inkfit.load_data(write_workbook("t.xlsx", rows))
    assert (dataset.classes, dataset.features) == (("a, b", "배"), ("길이", "price"))
    assert dataset.train.array == pytest.approx(np.array([[1.487, 1487], [2, 778]]))
    with pytest.raises(DataError, match="cannot be read"):
        inkfit.load_data(write_file("t.xlsx", Path("t.xlsx").read_bytes().replace(b"xl/", b"xx/")))


def test_too_many_rows_are_rejected_before_parsing(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGES", 1000)
    with pytest.raises(DataError, match="limit of 1,000 rows"):
        inkfit.load_data(write_file("t.csv", b"a,label\noops,x\n" + b"1,x\n" * 1000))


def test_rows_are_predicted_by_heading_and_keep_their_ids():
    model = inkfit.train(write_table({"a": A, "b": B, "label": WORDS}), epochs=1, epoch_size=64)
    expected = [prediction.confidence for prediction in model.predict(np.c_[A, B][:2])]
    for heading in ("PassengerId", "ticket"):
        path = write_table({heading: ["007", "892"], "B": B[:2], "a": A[:2]})
        ids, predictions = zip(*predict_table(model, path, None), strict=True)
        assert (find_id_heading(model, path, None), ids) == (heading, ("007", "892"))
        assert [prediction.confidence for prediction in predictions] == pytest.approx(expected)
    path = write_table({"a": A[:1], "b": B[:1]})
    assert (find_id_heading(model, path, None), next(predict_table(model, path, None))[0]) == (
        None,
        None,
    )
    with pytest.raises(DataError, match="remove the header"):
        next(predict_table(model, write_table({"age": A, "salary": B})))
    path = write_table({"a": ["1,487"], "b": [2]}, delimiter="\t")
    prediction = next(predict_table(model, path, decimal="comma"))[1]
    assert prediction.confidence == pytest.approx(
        model.predict(np.array([[1.487, 2]] * 2))[0].confidence
    )
    with pytest.raises(DataError, match="exactly one of 'b'"):
        next(predict_table(model, write_table({"a": A, "salary": B}), None))


@pytest.mark.parametrize(("later", "expected"), [(0.2, [255, 51]), (1, [255, 255]), (9, [1, 9])])
def test_later_rows_determine_the_scale_of_binary_rows(later, expected):
    blocks = ((np.full((1, 64), value, float), []) for value in (1, later))
    assert [values[0, 0] for values, _ in convert_to_pixels(blocks, "t.csv")] == expected


def read_listed_labels(directories, labels, heading="label", name="t.csv", **options):
    """Return the labels of ten listed images, or None if their directories are the classes."""
    files = [f"{directories[n // 5]}/{n}.png" for n in range(10)]
    for file in files:
        write_file(f"data/{file}", PNG)
    if name.endswith(".xlsx"):
        write_workbook(f"data/{name}", [("file", heading), *zip(files, labels, strict=True)])
    else:
        write_table({"file": files, heading: labels}, f"data/{name}")
    entries = list_entries(Path("data"))
    images = [entry for entry in entries if entry.is_image()]
    tables = [entry for entry in entries if entry.name == name]
    dataset = read_label_tables(tables, images, None, None, **options)
    return dataset and "".join(dataset.classes[i] for i in dataset.train.labels)


@pytest.mark.parametrize(
    ("directories", "labels", "options"),
    [
        (("batch1", "batch2"), "ababababab", {}),
        (("batch1", "batch2"), "aaaaabbbbb", {"heading": "shape"}),
        (("kim", "lee"), "ababababab", {"name": "t.xlsx"}),
        ("ab", "baaaabbbbb", {"is_explicit": True}),
    ],
)
def test_a_list_labels_images_in_any_directories(directories, labels, options):
    assert read_listed_labels(directories, labels, **options) == labels


@pytest.mark.parametrize(
    ("labels", "heading"),
    [("aaaaabbbbb", "label"), ("0000011111", "label"), ("klklklklkl", "writer")],
)
def test_class_directories_override_metadata_or_a_consistent_list(labels, heading):
    assert read_listed_labels("ab", labels, heading) is None


@pytest.mark.parametrize("labels", ["baaaabbbbb", "1000011111"])
def test_class_directories_and_a_list_must_agree(labels):
    with pytest.raises(DataError, match=r"disagree on 1 of the images: it labels a/0\.png"):
        read_listed_labels("ab", labels)


def test_a_feature_does_not_name_cover_images():
    write_table({"a": ROWS % 3, "label": ROWS % 2}, "data/t.csv")
    for number in range(3):
        write_file(f"data/{number}.png", PNG)
    *images, entry = list_entries(Path("data"))
    assert not is_file_list(entry, None)
    assert read_label_tables([entry], images, None, None) is None
    assert is_file_list(list_entries(write_table({"id": ROWS, "label": ROWS % 2}))[0], None)


def write_shard(name, labels, names="ab"):
    metadata = json.dumps({"info": {"features": {"label": {"names": list(names)}}}})
    columns = {"image": [{"bytes": PNG, "path": ""}] * len(labels), "label": labels}
    parquet.write_table(
        pyarrow.table(columns, metadata={"huggingface": metadata}), file := io.BytesIO()
    )
    write_file(f"hub/{name}.parquet", file.getvalue())


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001", "default/{}/0000"])
def test_parquet_splits_keep_their_own_rows_and_class_names(pattern, caplog):
    write_shard(pattern.format("train"), [0, 1])
    write_shard(pattern.format("test"), [0], names="ba")
    write_shard(pattern.format("extra"), [0, 0, 0])
    dataset = inkfit.load_data("hub")
    assert (len(dataset.train), dataset.classes[dataset.test.labels[0]]) == (2, "b")
    assert "Skipped the splits 'extra'" in caplog.text


def test_one_parquet_config_must_be_chosen():
    write_shard("letters/train-00000-of-00001", [0, 1])
    write_shard("signs/train-00000-of-00001", [0, 1], names="+=")
    with pytest.raises(DataError, match="configs, 'letters', 'signs'"):
        inkfit.load_data("hub")
    assert inkfit.load_data("hub/letters").classes == ("a", "b")
