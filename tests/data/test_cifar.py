"""CIFAR's pickles: torchvision's layouts, and files that the unpickler must reject."""

import pickle
import struct
from collections import OrderedDict

import numpy as np
import pytest
from torchvision.datasets import cifar

import inkfit
from inkfit.errors import DataError
from testkit.datasets import write_directory_dataset, write_tar_dataset

ROWS = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
META = pickle.dumps({"label_names": ["cat", "airplane"]})
# As Python 2 wrote the published files: byte strings, `numpy.core`, and memo indices from 1.
PYTHON_2_BATCH = (
    b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\n"
    b"q\x04K\x00\x85U\x01b\x87Rq\x05(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01"
    b"\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    + struct.pack("<i", ROWS.size)
    + ROWS.tobytes()
    + b"tbU\x06labelsq\x08]q\t(K\x01K\x00eu."
)


def generate_files(batch=PYTHON_2_BATCH):
    names = [name for name, _ in cifar.CIFAR10.train_list + cifar.CIFAR10.test_list]
    files = dict.fromkeys(names, batch) | {"batches.meta": META}
    return {f"cifar-10-batches-py/{name}": content for name, content in files.items()}


@pytest.mark.filterwarnings("ignore:dtype", "ignore:numpy.core")
def test_every_layout_loads_as_in_torchvision(monkeypatch):
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    root = write_directory_dataset({"README": b""})
    archive = write_tar_dataset(generate_files(), "data/cifar-10-python.tar.gz")
    datasets = [inkfit.load_data(root), inkfit.load_data(archive)]
    write_directory_dataset(generate_files())
    datasets += [inkfit.load_data(root), inkfit.load_data("data/cifar-10-batches-py")]
    expected = cifar.CIFAR10(root)
    for dataset in datasets:
        assert list(dataset.classes) == expected.classes
        assert np.array_equal(dataset.train.array, expected.data)
        assert dataset.train.labels.tolist() == expected.targets
        assert len(dataset.test) == 2


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (pickle.dumps(OrderedDict(data=ROWS, labels=[0, 1])), "OrderedDict is not an array type"),
        (pickle.dumps({"data": ROWS.astype(object), "labels": [0, 1]}), "not an integer type"),
        (pickle.dumps({"data": ROWS, "labels": [0]}), "for 1 labels"),
        (PYTHON_2_BATCH.replace(b"K\x02M\x00\x0c", b"J\0\0\0\x7fM\x00\x0c"), "match its size"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "memo index"),
        (b"\x80\x02N" + b"\x85" * 1000 + b".", "too numerous"),
        (PYTHON_2_BATCH[:500], "expected 6144 bytes"),
    ],
    ids=["class", "objects", "labels", "shape", "memo", "nesting", "truncated"],
)
def test_invalid_pickle_is_rejected(batch, reason):
    with pytest.raises(DataError, match=f"data_batch_1.*{reason}"):
        inkfit.load_data(write_directory_dataset(generate_files(batch)))


def test_root_with_both_data_sets_is_rejected():
    files = generate_files() | {"cifar-100-python/meta": META, "cifar-100-python/train": b""}
    with pytest.raises(DataError, match="'cifar-10-batches-py', 'cifar-100-python'"):
        inkfit.load_data(write_directory_dataset(files))
