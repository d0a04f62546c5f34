import gzip
import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from thinwire.errors import InputError

X = np.arange(8, dtype=np.float32).reshape(4, 2)
Y = np.array([0, 1, 1, 0])


def test_npz_with_text_labels_and_sites(load, tmp_path):
    np.savez(tmp_path / "a.npz", X=X, kind=["b", "a", "a", "b"], lab=[7, 3, 7, 7])
    data = load("a.npz", label="kind", site="lab")
    assert (data.train.inputs.dtype, data.train.inputs.tolist()) == (np.float32, X[[0, 2, 3, 1]].tolist())
    assert (data.train.targets.tolist(), data.schema.sites) == ([1, 0, 1, 0], ("7", "3"))


def test_npz_images_stay_bytes_when_standardised(load, tmp_path):
    images = np.arange(36, dtype=np.uint8).reshape(4, 3, 3)
    np.savez_compressed(tmp_path / "a.npz", x_train=images, y_train=Y[:, None], x_test=images[:1], y_test=Y[:1])
    data = load("a.npz", standardize=True)
    assert (data.train.inputs.dtype, data.test.inputs.shape) == (np.uint8, (1, 1, 3, 3))
    assert data.schema.pixel_scale == pytest.approx((1 / images.std(), -images.mean() / images.std()))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "'x' is of type object"),
        ({"x": X, "y": Y[:3]}, "Give one label"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "row 3, column 2: the value is not finite"),
        ({"x": X, "z": Y}, "Choose from: x, z"),
    ],
)
def test_bad_npz(load, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load("a.npz")


def test_an_npz_header_that_claims_too_much(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("y.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(InputError, match="claims 8,000,000,000,000 bytes"):
        load("a.npz")


def leaf(**labels):
    """Each image is filled with its label."""
    data = {user: {"x": [[y / 255] * 784 for y in ys], "y": ys} for user, ys in reversed(labels.items())}
    return json.dumps({"users": list(labels), "num_samples": list(map(len, labels.values())), "user_data": data})


def test_leaf_writers_are_grouped_in_file_order(load, write):
    write("set/train/all_10.json", leaf(c=[5]))
    write("set/train/all_2.json.gz", gzip.compress(leaf(b=[1, 2], a=[61]).encode()))
    write("set/test/all.json", leaf(c=[7], b=[8], a=[]))
    data = load("set", partition="by-user", agents=2)
    assert (data.schema.sites, len(data.schema.classes)) == (("b", "a", "c"), 62)
    assert (data.train.inputs.dtype, data.train.inputs.shape) == (np.uint8, (4, 1, 28, 28))
    assert data.train.inputs[:, 0, 9, 9].tolist() == data.train.targets.tolist() == [1, 2, 61, 5]
    assert (data.train.sizes.tolist(), data.test.targets.tolist(), data.shared_test) == ([3, 1], [8, 7], False)
    assert load("set/train/all_2.json.gz", partition="by-user", agents=None).train.sizes.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (leaf(a=[1])[:-30], r"cut off \(line 1, column"),
        (leaf(a=[1]).replace('"num_samples": [1]', '"num_samples": [9]'), "the 9 rows that num_samples claims"),
        (leaf(a=[1]).replace('["a"], "num_samples": [1]', '[], "num_samples": []'), "'a' has data but is not listed"),
        ("[1, 2]", "is not LEAF JSON"),
    ],
    ids=["cut off", "short", "unlisted", "other"],
)
def test_bad_leaf(load, write, text, message):
    with pytest.raises(InputError, match=message):
        load(write("a.json", text))


def test_femnist_parquet_holds_out_a_tenth_of_each_writer(load, tmp_path, monkeypatch):
    def png(shade):
        Image.new("L", (28, 28), shade).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    table = {"image": [png(n) for n in range(30)], "writer_id": ["w1", "w1", "w0"] * 10, "character": range(30)}
    (tmp_path / "femnist").mkdir()
    pq.write_table(pa.table(table), tmp_path / "femnist/train-00000-of-00001.parquet")
    monkeypatch.setenv("THINWIRE_DATA", str(tmp_path))
    data = load("femnist", partition="by-user", agents=None)
    assert (data.train.sizes.tolist(), data.test.sizes.tolist(), data.schema.sites) == ([18, 9], [2, 1], ("w1", "w0"))
    assert data.train.inputs[:, 0, 0, 0].tolist() == data.train.targets.tolist()
    assert sorted([*data.train.targets, *data.test.targets]) == list(range(30))
