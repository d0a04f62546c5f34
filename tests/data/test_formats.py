"""Workbooks and the files of statistics packages, and the formats that are named and not read."""

import gzip
import io
import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from data.tables import CLEAN, assert_clean
from PIL import Image

from thinwire.errors import InputError

FRAME = pd.read_csv(io.StringIO(CLEAN))


def test_a_workbook_may_have_a_title_blank_rows_and_further_sheets(load, tmp_path, caplog):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        FRAME.reindex([0, 9, 1, 2]).to_excel(book, sheet_name="Rows", index=False, startrow=3, startcol=1)
        book.sheets["Rows"]["A1"] = "Outcome study,\n2024"
        FRAME[:1].to_excel(book, sheet_name="Notes")
    assert_clean(load("a.xlsx", label="outcome", site="site"))
    assert "has 2 sheets, and only the first is read: 'Rows'" in caplog.text


def test_a_workbooks_fault_is_located_by_its_row(load, tmp_path):
    FRAME.assign(age=[1, "old", 3]).to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    with pytest.raises(InputError, match=r"a\.xlsx, row 5, column 'age': 'old' is not a number"):
        load("a.xlsx", label="outcome")


@pytest.mark.parametrize("keys", [{}, {"decimal": ","}])
def test_a_workbooks_numbers_have_no_doubtful_mark(load, tmp_path, keys):
    pd.DataFrame({"x": [1.234, 2.001], "label": [0, 1]}).to_excel(tmp_path / "a.xlsx", index=False)
    assert load("a.xlsx", **keys).train.inputs.ravel().tolist() == [1.234, 2.001]


def test_stata_with_value_labels_and_gaps(load, tmp_path):
    FRAME.astype({"smoker": "category"}).to_stata(tmp_path / "a.dta", write_index=False, version=118)
    assert_clean(load("a.dta", label="outcome", site="site"))
    FRAME.assign(age=[1, None, 3]).to_stata(tmp_path / "a.dta", write_index=False, version=118)
    with pytest.raises(InputError, match="row 2, column 'age': the cell is empty"):
        load("a.dta", label="outcome", site="site")


def test_a_sas_transport_file_keeps_its_zeros(load):
    """ReadStat wrote the file, with the doses 0, 2.5 and a gap."""
    data = load(str(Path(__file__).with_name("doses.xpt")), missing="fill")
    assert data.train.inputs.tolist() == [[0, 1, 0], [2.5, 0, 1], [1.25, 1, 0]]
    assert (data.schema.classes, data.schema.categories) == (("0", "1"), {"WARD": ("east", "west")})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.xlsx", "a workbook"),
        ("a.xls", "a workbook"),
        ("a.dta", "a Stata"),
        ("a.sas7bdat", "a SAS"),
        ("a.xpt", "a SAS"),
    ],
)
def test_a_damaged_file_is_named(load, write, name, kind):
    with pytest.raises(InputError, match=f"{name} cannot be read as {kind}"):
        load(write(name, b"PK\x03\x04 and no more"))


def write_database(path):
    with closing(sqlite3.connect(path)) as database:
        FRAME.to_sql("rows", database)


@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (FRAME.to_feather, "Feather"),
        (FRAME.to_parquet, "a Parquet file"),
        (lambda path: FRAME.to_excel(path.open("wb", buffering=0), engine="openpyxl"), "a workbook"),
        (write_database, "an SQLite database"),
        (lambda path: path.write_bytes(pickle.dumps(FRAME)), "pickle"),
        (lambda path: Image.new("L", (2, 2)).save(path, "PNG"), "an image"),
        (lambda path: path.write_bytes(b"$FL2@(#) SPSS DATA FILE" + bytes(99)), "an SPSS file"),
        (lambda path: path.write_bytes(gzip.compress(b"X\n\0\0\0\3\0\4\3\1")), "an R data file"),
    ],
)
def test_a_binary_format_is_named_whatever_the_file_is_called(load, tmp_path, save, kind):
    save(tmp_path / "a.csv")
    with pytest.raises(InputError, match=f"a.csv is .*{kind}") as refusal:
        load("a.csv")
    assert "encoding" not in str(refusal.value)


@pytest.mark.parametrize("folder", ["", "cat", "train/cat"])
def test_a_folder_of_images_is_named(load, write, folder):
    write(f"pets/{folder}/1.JPG", b"")
    with pytest.raises(InputError, match=r"pets is a folder of images.*FILE\.py:FUNCTION"):
        load("pets")


@pytest.mark.parametrize("keys", [{}, {"encoding": "utf-8"}])
@pytest.mark.parametrize("last", ["ü", "€", "🙂"])
def test_a_table_that_is_cut_off_inside_a_letter(load, write, last, keys):
    with pytest.raises(InputError, match=r"a\.csv is damaged or cut off \(it ends inside a letter, in line 5"):
        load(write("a.csv", (CLEAN + last).encode()[:-1]), label="outcome", **keys)


def test_utf_16_that_is_cut_off_inside_a_letter(load, write):
    with pytest.raises(InputError, match=r"a\.csv is damaged or cut off"):
        load(write("a.csv", CLEAN.encode("utf-16")[:-1]), label="outcome")


@pytest.mark.parametrize("rows", ["1,30,a,9\n2,40,b,8", '"1",30,a,9\n"1",40,b,8', '"1",30,a,9\n"2",40,b'])
def test_rows_that_are_too_long_are_not_taken_to_have_names(load, write, rows):
    with pytest.raises(InputError, match="line 2, column 4: the row has 4 cells, and the header 3"):
        load(write("a.csv", f"id,age,label\n{rows}"))
