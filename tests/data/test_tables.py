import pandas as pd
import pytest
from data.tables import CLEAN, FORMS, assert_clean
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thinwire import memory
from thinwire.data.tables import csv_reader, csv_rows
from thinwire.errors import InputError


def use_blocks_of(monkeypatch, size):
    monkeypatch.setattr(csv_rows, "FIRST_BLOCK_BYTES", size)
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", size)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_one(load, write, form):
    assert_clean(load(write("a.csv", FORMS[form]), label="outcome", site="site"))


def test_a_key_may_store_its_accents_otherwise(load, write):
    assert load(write("a.csv", CLEAN), label="outcome", ignore=["gro\u0308ße"]).schema.columns == (
        "site",
        "age",
        "smoker",
    )


def test_parquet(load, write, tmp_path):
    frame = pd.read_csv(tmp_path / write("a.csv", CLEAN)).astype({"smoker": "category"}).set_axis([7, 3, 9])
    frame.to_parquet(tmp_path / "a.parquet")
    assert_clean(load("a.parquet", label="outcome", site="site"))
    frame.assign(age=[1, None, 3]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 2, column 'age': the cell is empty"):
        load("a.parquet", label="outcome", site="site")
    with pytest.raises(InputError, match="damaged or cut off"):
        load(write("b.parquet", (tmp_path / "a.parquet").read_bytes()[:-20]))


def test_cyrillic_windows_text(load, write):
    text = "возраст;label\n1;здоровый пациент\n2;больной пациент\n".encode("cp1251")
    guessed, told = (load(write("a.csv", text), **keys) for keys in ({}, {"encoding": "windows-1251"}))
    assert told.schema.classes == ("больной пациент", "здоровый пациент")
    for data in (guessed, told):
        assert (data.train.inputs.tolist(), data.train.targets.tolist()) == ([[1], [2]], [1, 0])


def test_a_code_page_that_was_assumed_is_reported(load, write, caplog):
    text = "№;вес;label\n7;1\xa0250,5;Ясно\n3;2,5;Дождь\n5;–;Чисто\n1;4;ясень\n"
    keys = {"label": "label", "missing": "fill"}
    told = load(write("a.csv", text.encode("cp1251")), encoding="cp1251", **keys)
    load(write("b.csv", text), **keys)
    load(write("c.csv", "x,label\n1,a\n2,b"), **keys)
    load(write("d.csv", CLEAN.encode("cp1252")), label="outcome", encoding="cp1252")
    assert "cp1252" not in caplog.text
    guessed = load("a.csv", **keys)
    assert "a.csv is not Unicode, and is read as cp1252" in caplog.text
    assert guessed.train.inputs.tolist() == told.train.inputs.tolist() == [[7, 1250.5], [3, 2.5], [5, 419], [1, 4]]
    labels = [guessed.schema.classes[target].encode("cp1252").decode("cp1251") for target in guessed.train.targets]
    assert labels == ["Ясно", "Дождь", "Чисто", "ясень"]


def test_ignored_and_declared_columns(load, write):
    source = write("a.csv", 'note,zip,y\n"two\nlines, ""quoted""",0100,0.5\n,AB1,2\n')
    data = load(source, ignore=["Note"], text_columns=["zip"], task="regression")
    assert (data.train.inputs.tolist(), data.train.targets.tolist()) == ([[1, 0], [0, 1]], [0.5, 2])
    assert (data.schema.classes, data.schema.categories) == (None, {"zip": ("0100", "AB1")})


@pytest.mark.parametrize(("text", "point", "comma"), [("x;y\n1.234;0", 1.234, 1234), ('x,y\n"1,234",0', 1234, 1.234)])
def test_an_ambiguous_number_needs_the_decimal_key(load, write, text, point, comma):
    source = write("a.csv", text)
    with pytest.raises(InputError, match=r"line 2, column 'x'.*Set data\.decimal"):
        load(source, task="regression")
    assert [load(source, task="regression", decimal=mark).train.inputs.item() for mark in ".,"] == [point, comma]


def test_a_test_file_may_order_its_columns_otherwise(load, write):
    keys = {"source": write("a.csv", CLEAN), "label": "outcome", "site": "site"}
    data = load(**keys, test=write("b.csv", "OUTCOME;Smoker;Größe;age\nwell;yes;2,5;60\n"))
    assert (data.test.inputs.tolist(), data.test.targets.tolist(), data.shared_test) == ([[60, 2.5, 0, 1]], [1], True)


@pytest.mark.parametrize(("site", "sizes", "shared"), [("Malmö", [0, 1], False), ("Oslo", [1], True)])
def test_test_rows_go_to_their_sites_if_all_are_known(load, write, site, sizes, shared):
    test = write("b.csv", f"{CLEAN.split()[0]}\n{site},1,1,no,ill")
    data = load(write("a.csv", CLEAN), label="outcome", site="site", test=test)
    assert (data.test.sizes.tolist(), data.shared_test) == (sizes, shared)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Malmö,,1,no,ill", "column 'age': the cell is empty"),
        ("Malmö,old,1,no,ill", "column 'age': 'old' is not a number"),
        ("Malmö,NaN,1,no,ill", "column 'age': 'NaN' is not a number"),
        ("Malmö,1e999,1,no,ill", "column 'age': 1e999 is too large"),
        ('Malmö,1,"2,5",no,ill', "column 'größe': '2,5' does not fit the decimal mark"),
        ("Malmö,1,1,no,NA", "column 'outcome': 'NA' is a missing value"),
        ("Malmö,1,1,#N/A,ill", "column 'smoker': '#N/A' is a missing value"),
        ("Malmö,1,1,No.,ill", "column 'smoker': 'No.' is another spelling of 'no'"),
        ("Malmö,1,1,no,ill.", "column 'outcome': 'ill.' is another spelling of 'ill'"),
        ("Malmö,1,1", "column 'smoker': the row ends after 3 of 5 cells"),
        ("Malmö,1,2,5,no,ill", "column 6: the row has 6 cells"),
        ('Malmö,1,1,no,"ill\nMalmö,1,1,no,ill', "Close the quote"),
        (CLEAN.split()[0], "column 'age': 'age' is not a number"),
    ],
)
def test_faults_are_located(load, write, row, message):
    with pytest.raises(InputError, match=f"a.csv, line 7.*{message}"):
        load(write("a.csv", f"Title\n{CLEAN}\n{row}"), label="outcome", site="site")


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN, {}, "Set data.label to one of: site, age"),
        (CLEAN, {"label": "outcom"}, "Did you mean 'outcome'"),
        (CLEAN, {"label": "outcome", "site": "sit"}, "data.site .* Did you mean 'site'"),
        (CLEAN, {"label": "outcome", "ignore": ["ag"]}, "data.ignore .* Did you mean 'age'"),
        (CLEAN, {"label": "outcome", "site": "site", "agents": 3}, "more agents than the 2 users or sites"),
        (CLEAN, {"label": "outcome", "task": "regression"}, "line 2, column 'outcome': regression needs numbers"),
        ("", {}, "has no header"),
        ("1,2\n3,4\n", {}, "has no header"),
        ("x,y\n", {}, "has no rows"),
        ("1,0\nx,y\n2,1\n", {}, "line 1: this looks like a row"),
        ("x,X,y\n1,2,0\n", {}, "line 1, column 2: 'x' is repeated"),
        ("x,,y\n1,2,0\n", {}, "line 1, column 2: the column has no name"),
        ("x,y\n1,0\n2,0\n", {}, "needs two classes"),
        ("x,y\n5 kg,0\n7 kg,1\n", {}, "line 2, column 'x': '5 kg' .* not plain numbers"),
        ("x,y\n5%,0\n7%,1\n", {}, "line 2, column 'x': '5%' .* not plain numbers"),
        ("x,y\n2024-01-02,0\n2024-01-03,1\n", {}, "line 2, column 'x': .* not plain numbers"),
        ("x,y\n" + "".join(f"name{n},{n % 2}\n" for n in range(30)), {}, "30 different texts"),
        ("x,y\n" + "".join(f"1,{n}.5\n" for n in range(30)), {}, 'Set data.task = "regression"'),
    ],
)
def test_tables_that_cannot_be_used(load, write, text, keys, message):
    with pytest.raises(InputError, match=message):
        load(write("a.csv", text), **keys)


def test_too_many_categories_for_memory(load, write, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**6)
    with pytest.raises(InputError, match="1,000 rows of 1,000 inputs, needs about 16 MB"):
        load(write("a.csv", "x,y\n" + "".join(f"n{n},{n % 2}\n" for n in range(1000))), text_columns=["x"])


@pytest.mark.parametrize(("source", "message"), [("gone.csv", "gone.csv does not exist"), ("mnst", "mean 'mnist'")])
def test_a_missing_source(load, source, message):
    with pytest.raises(InputError, match=message):
        load(source)


def test_a_cell_may_be_long(load, write, monkeypatch):
    use_blocks_of(monkeypatch, 1000)
    for note in ("word " * 40_000, '"' + "line, one\n" * 20_000 + '"'):
        data = load(write("a.csv", f"note,x,label\n{note},1,a\nshort,2,b\n\nshort,3,b"), ignore=["note"])
        assert data.train.inputs.tolist() == [[1], [2], [3]]


def test_lines_are_counted_below_a_cell_that_spans_several(load, write):
    with pytest.raises(InputError, match="line 5, column 'x': 'two' is not a number"):
        load(write("a.csv", 'note,x,label\n"a\n\nb",1,0\nc,two,1\n'), ignore=["note"])


@pytest.mark.parametrize("rows", ['1,"a\n2,b\n3,"b\n4,a', '1,"a\n2,b\n3,b', '1,"a'])
def test_a_stray_quote_swallows_no_row(load, write, rows):
    with pytest.raises(InputError, match=r"line 4.*Close the quote"):
        load(write("a.csv", f"x,label\n0,a\n0,b\n{rows}"))


@pytest.mark.parametrize("row", ['1,"a"b', '"1"2,a', '""1,a', '1,"a,"b', '1,"a" "b"', '1,"a"""b'])
def test_text_after_a_closing_quote_is_refused(load, write, row):
    with pytest.raises(InputError, match="line 4: a quoted cell does not end at a delimiter"):
        load(write("a.csv", f"x,label\n0,a\n0,b\n{row}\n"))


@pytest.mark.parametrize("block", [1, 20, 1000])
@pytest.mark.parametrize("form", FORMS)
def test_blocks_may_end_at_any_line(load, write, monkeypatch, form, block):
    use_blocks_of(monkeypatch, block)
    assert_clean(load(write("a.csv", FORMS[form]), label="outcome", site="site"))


CELLS = [
    "1",
    "-0",
    "2.5",
    '"2,5"',
    "1.234",
    '"1,234"',
    " 7 ",
    "1e3",
    "0x1",
    "inf",
    "NA",
    "",
    "?",
    "a",
    ' "a"',
    '"a""b"',
    '"a"b',
    '"1"2',
    '""1',
    '"a,"b',
    '"a" ',
    '"7" ',
    'a"b',
    '"a',
    "u\u0308",
    "\ufeffa",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.lists(st.sampled_from(CELLS), min_size=2, max_size=2),
    st.lists(st.sampled_from(CELLS), min_size=2, max_size=2),
    st.sampled_from(",;"),
    st.sampled_from(["refuse", "drop", "fill"]),
)
def test_blocks_and_early_conversion_change_no_result(load, write, first, later, delimiter, missing):
    rows = [["p", "q", "label"], [*first, "0"], [*first, "1"], [*later, "0"], ["3", first[1], "1"]]
    source = write("a.csv", "\n".join(map(delimiter.join, rows)))

    def outcome(block, takes_shortcuts=True):
        with pytest.MonkeyPatch.context() as patches:
            use_blocks_of(patches, block)
            if not takes_shortcuts:
                patches.setattr(csv_rows, "_has_tidy_quotes", lambda *_: False)
                patches.setattr(csv_reader, "_choose_conversion", lambda *_: csv_reader._Conversion())
            try:
                data = load(source, missing=missing)
            except InputError:
                return "refused"
        return data.train.inputs.tobytes(), data.schema

    assert outcome(1) == outcome(1000) == outcome(1000, takes_shortcuts=False)


@pytest.mark.parametrize("block", [1, 5, 12, 1000])
def test_lines_are_counted_across_blocks(load, write, monkeypatch, block):
    use_blocks_of(monkeypatch, block)
    text = 'note,x,label\na,1,0\n\n"b\n\n1,2,3\nc",2,1\n,,\n "d",3,0,\ne,4,1\n'
    assert load(write("a.csv", text), ignore=["note"]).train.inputs.tolist() == [[1], [2], [3], [4]]
    with pytest.raises(InputError, match="line 11, column 'x': 'five' is not a number"):
        load(write("a.csv", f"{text}f,five,0"), ignore=["note"])
