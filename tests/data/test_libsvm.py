import bz2
import gzip
import lzma

import numpy as np
import pytest

from thinwire import memory
from thinwire.errors import InputError

CLEAN = "+1 1:0.5 3:-2\n-1\n-1 2:4\n"
INPUTS = [[0.5, 0, -2], [0, 0, 0], [0, 4, 0]]
FORMS = {
    "clean": CLEAN,
    "labels 0 and 1": "1 1:0.5 3:-2\n0\n0 2:4\n",
    "labels 1 and 2": "2.0 1:0.5 3:-2\n1\n1 2:4\n",
    "indices from 0": "+1 0:0.5 2:-2\n-1\n-1 1:4\n",
    "comments": "# made by hand\n+1 1:0.5 3:-2 # first\n\n-1\n-1 2:4\n",
    "qid": "+1 qid:7 1:0.5 3:-2\n-1 qid:7\n-1 qid:8 2:4\n",
    "crlf": CLEAN.replace("\n", " \r\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "no final newline": CLEAN.strip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_one(load, write, form):
    rows = load(write("rows", FORMS[form])).train
    assert (rows.inputs.format, rows.inputs.dtype) == ("csr", np.float64)
    assert rows.inputs.toarray().tolist() == INPUTS
    assert rows.targets.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("test", "first_row", "test_row"),
    [
        ("1 2:7", [0.5, 0, -2], [0, 7, 0]),
        ("1 4:7", [0.5, 0, -2, 0], [0, 0, 0, 7]),
        ("1 0:7", [0, 0.5, 0, -2], [7, 0, 0, 0]),
    ],
)
def test_training_and_test_files_share_width_and_index_base(load, write, test, first_row, test_row):
    data = load(write("a.svm", CLEAN), test=write("b.svm", test))
    assert data.train.inputs.toarray()[0].tolist() == first_row
    assert (data.test.inputs.toarray().tolist(), data.test.targets.tolist()) == ([test_row], [1])


def test_overrides(load, write):
    data = load(write("a.svm", CLEAN), index_base=0, features=5)
    assert data.train.inputs.toarray()[0].tolist() == [0, 0.5, 0, -2, 0]


def test_classes_sort_as_numbers(load, write):
    assert load(write("a.svm", "10 1:1\n9 1:1\n-1 1:1\n")).schema.classes == ("-1", "9", "10")


def test_standardising_keeps_zeros(load, write):
    data = load(write("a.svm", CLEAN), standardize=True)
    np.testing.assert_allclose(data.train.inputs.toarray(), INPUTS / np.std(INPUTS, axis=0))


def test_an_index_of_two_billion_stays_sparse(load, write):
    source = write("a.svm", "1 2000000000:1\n0 1:1\n")
    data = load(source)
    assert (data.schema.input_shape, data.train.inputs.indices.tolist()) == ((2 * 10**9,), [2 * 10**9 - 1, 0])
    with pytest.raises(InputError, match="2,000,000,000 features needs about 400 GB"):
        load(source, standardize=True)


@pytest.mark.parametrize(
    ("line", "keys", "message"),
    [
        ("1 1:nan", {}, "line 5, column 3: the value 'nan'"),
        ("1 1:1 2:x", {}, "line 5, column 7: the value 'x'"),
        ("1 1:1 2:", {}, "line 5, column 7: '2:' is not INDEX:VALUE"),
        ("1 1:1 2", {}, "line 5, column 7: '2' is not INDEX:VALUE"),
        ("1 2:1 2:1", {}, "line 5, column 7: index 2 follows 2"),
        ("1:1 2:1", {}, "line 5, column 1: the label '1:1'"),
        ("1 5000000000:1", {}, "line 5, column 3: index 5000000000 is above the limit"),
        ("1 9:1", {"features": 3}, "line 5: index 9 is outside 1 to 3. Raise data.features"),
        ("1 0:1", {"index_base": 1}, "line 5: index 0 is outside 1 to 3. Set data.index_base = 0"),
    ],
)
def test_faults_are_located(load, write, line, keys, message):
    with pytest.raises(InputError, match=f"a.svm, {message}"):
        load(write("a.svm", f"# title\n{CLEAN}{line}"), **keys)


def test_a_test_file_with_other_labels(load, write):
    with pytest.raises(InputError, match=r"b\.svm, line 2: no training row has the label '0'"):
        load(write("a.svm", CLEAN), test=write("b.svm", "1 1:1\n0 1:1\n"))


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz"])
def test_a_cut_off_archive(load, write, form):
    with pytest.raises(InputError, match="rows is damaged or cut off"):
        load(write("rows", FORMS[form][:-9]))


def test_an_archive_that_unpacks_beyond_memory(load, write, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**6)
    with pytest.raises(InputError, match="unpacked so far needs about"):
        load(write("a.gz", gzip.compress(b"1 1:1\n" * 10**5)))
