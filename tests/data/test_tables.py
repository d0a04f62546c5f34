import gzip

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thinwire import memory
from thinwire.data import delimited
from thinwire.errors import InputError

CLEAN = "site,age,größe,smoker,outcome\nZürich,34,1.5,yes,ill\nMalmö,51,-0.25,no,well\nZürich,47,1250.5,no,well\n"
SEMICOLONS = CLEAN.replace(",", ";")
FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and thousands": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "quoted decimal commas": "".join(f'"{line}"\n' for line in CLEAN.replace(",", '","').replace(".", ",").split()),
    "spelled otherwise": CLEAN.replace("34", "+3.4E1").replace("-0.25", "−.25").replace("51", "51."),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Outcome study, 2024,,,\nExported: Monday\n\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "stray spaces": CLEAN.replace("yes", '"yes"').replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "upper-case header": CLEAN.replace("site", "SITE").replace("outcome", "Outcome"),
    "row names": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.split())),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "rows of other spaces": CLEAN + "\x0c\n\u2003,,,,\n",
    "a quoted space beyond the last column": CLEAN.replace("ill", 'ill," "'),
    "no final newline": CLEAN.strip(),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "one longer row": CLEAN.replace("ill", "ill,,"),
    "header on two lines": CLEAN.replace("age", '"age\n"'),
    "gzip": gzip.compress(CLEAN.encode()),
}


def assert_clean(data):
    assert data.train.inputs.tolist() == [[34, 1.5, 0, 1], [47, 1250.5, 1, 0], [51, -0.25, 1, 0]]
    assert (data.train.targets.tolist(), data.train.sizes.tolist(), data.agents) == ([0, 1, 1], [2, 1], 2)
    schema = data.schema.to_json()
    assert (schema["classes"], schema["sites"]) == (["ill", "well"], ["Zürich", "Malmö"])
    assert (schema["columns"], schema["categories"]) == (["age", "größe", "smoker"], {"smoker": ["no", "yes"]})
    assert schema["label"].lower() == "outcome"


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
        ("Malmö,1,1,no,Ill", "column 'outcome': 'Ill' is another spelling"),
        ("Malmö,1,1,No,ill", "column 'smoker': 'No' is another spelling of 'no'"),
        ("Malmö,1,1,no,ill.", "column 'outcome': 'ill.' is another spelling of 'ill'"),
        ("Malmö,1,1,no,ｉｌｌ\u200b", "column 'outcome': .* is another spelling of 'ill'"),
        ("malmö,1,1,no,ill", "column 'site': 'malmö' is another spelling"),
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


def table(header, cells):
    """One column of the given cells, beside labels that alternate."""
    return header + "".join(f'\n"{cell}",{row % 2}' for row, cell in enumerate(cells))


def labelled(labels):
    return "x,label" + "".join(f"\n{row % 3},{label}" for row, label in enumerate(labels))


def test_a_cell_may_be_long(load, write, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 1000)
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
    monkeypatch.setattr("thinwire.data.regular._BLOCK", block)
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
def test_the_quick_reader_agrees_with_the_careful_one(load, write, first, later, delimiter, missing):
    rows = [["p", "q", "label"], [*first, "0"], [*first, "1"], [*later, "0"], ["3", first[1], "1"]]
    source = write("a.csv", "\n".join(map(delimiter.join, rows)))

    def outcome(*patch):
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(*patch)
            try:
                data = load(source, missing=missing)
            except InputError:
                return "refused"
        return data.train.inputs.tobytes(), data.schema

    careful = outcome(delimited, "read_regular", lambda *_: None)
    assert outcome("thinwire.data.regular._START", 1) == outcome("thinwire.data.regular._START", 1000) == careful


@pytest.mark.parametrize(
    "cells",
    [
        ["5%", "NA", "7%"],
        ["$1.50", " $-   ", "$2.50"],
        [f"{n}kg" for n in range(50, 56)],
        [f"{n}°C" for n in range(-3, 4)] + ["unknown"],
        [f"€ {n}" for n in range(9)] + ["free"],
        [f"({n})" for n in range(9)],
        ["01-Jan-24", "02-Feb-24"],
        ["Jan 5, 2024", "March 12, 2024"],
        ["Jan-24", "Feb-24"],
        [f"{n}/1/24" for n in range(1, 9)] + ["never"],
    ],
    ids=lambda cells: cells[0],
)
def test_amounts_and_dates_do_not_become_categories(load, write, cells):
    source = write("a.csv", table("x,label", cells * 2))
    with pytest.raises(InputError, match=r"line 2, column 'x': .* not plain numbers"):
        load(source)
    assert load(source, text_columns=["x"]).schema.input_shape == (len(cells),)


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "5G"],
        ["1A", "1B", "2A", "2B", "3A", "3B"],
        [f"{n}th" for n in range(5, 13)],
        [f"{n}0-{n}9" for n in range(1, 9)],
        [f"A{n}" for n in range(11, 19)],
        ["<$10k", "$10k-$20k", "unknown"],
        ["EU", "NA", "None", "-"],
        ["jan", "may"],
    ],
    ids=lambda cells: cells[0],
)
def test_categories_may_hold_digits(load, write, cells):
    assert set(load(write("a.csv", table("x,label", cells * 2))).schema.categories["x"]) == set(cells)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("age,smoker,ill\n54,Y,1\n55,N,0\n", {}, "Set data.label to one of: age, smoker, ill"),
        ("a,b,smoker\n0,1,Y\n1,1,N\n", {}, "Set data.label to one of: a, b, smoker"),
        ("town,smoker\nOslo,Y\nBern,N\n", {}, "Set data.label to one of: town, smoker"),
        ("age,smoker,ill\n54,Y,1\n55,N,0\n", {"label": "y"}, "unknown column 'y'"),
        ("54,Y,1\n55,N,0\n", {}, "has no header.*data.columns"),
        ("54,Y,1\n55,,0\n", {}, "has no header.*data.columns"),
        ("0.5,3,60\n0.7,4,61\n", {"label": "3"}, "has no header.*data.columns"),
        ("1,2\n3,4\n", {"label": "2"}, "has no header.*data.columns"),
    ],
)
def test_a_row_is_not_taken_for_the_header(load, write, text, keys, message):
    with pytest.raises(InputError, match=message):
        load(write("a.csv", text), **keys)


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("0,1,2", {"label": "2"}),
        ("0,1,y", {}),
        ("400,410,y", {}),
        ("age,2021,Y", {}),
        ("2010,2015,2020", {"label": "2020"}),
        ("400,410,label", {}),
        ("400,410,420", {"label": "420", "columns": ["400", "410", "420"]}),
        ("Study,of,things\na,b,y", {}),
    ],
)
def test_a_header_may_look_like_a_row(load, write, header, keys):
    data = load(write("a.csv", f"{header}\n5,6,1\n7,8,0\n"), **keys)
    assert (data.train.inputs.tolist(), data.train.targets.tolist()) == ([[5, 6], [7, 8]], [1, 0])


@pytest.mark.parametrize(
    "form", ["clean", "decimal commas", "tabs", "stray spaces", "trailing delimiters", "row names"]
)
@pytest.mark.parametrize("above", ["", "|1x3 Cross validator\n\n", "# exported, today\n"])
def test_a_file_without_a_header(load, write, form, above):
    columns = ["row"] * (form == "row names") + CLEAN.split()[0].split(",")
    source = write("a.data", above + FORMS[form].partition("\n")[2])
    assert_clean(load(source, columns=columns, label="outcome", site="site", ignore=columns[:-5]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,a\n4,5,6,b\n", "line 1: data.columns names 3 columns, but .* into 4"),
        ("1,a\n4,5,b\n", "line 1, column 'label': the row ends after 2 of 3"),
        ("u,v,class\n1,2,a\n4,5,b\n", "line 1, column 'p': 'u' is not a number"),
    ],
)
def test_columns_that_do_not_fit_the_file(load, write, text, message):
    with pytest.raises(InputError, match=message):
        load(write("a.csv", text), columns=["p", "q", "label"])


@pytest.mark.parametrize("codes", [("250.1", "250.10"), ("038", "38"), ("9007199254740992", "9007199254740993")])
def test_labels_that_are_one_number_do_not_merge(load, write, codes):
    source = write("a.csv", labelled([*codes, "7"]))
    with pytest.raises(InputError, match=f"line 3, column 'label': '{codes[1]}' is the same number as '{codes[0]}'"):
        load(source)
    assert set(load(source, text_columns=["label"]).schema.classes) == {*codes, "7"}


@pytest.mark.parametrize("codes", [("250.1", "250.10"), ("038", "38"), ("9007199254740992", "9007199254740993")])
def test_labels_that_are_one_number_do_not_merge_across_files(load, load_apart, write, codes):
    for agent, code in enumerate(codes):
        write(f"{agent}.csv", labelled([code, "7"]))
    message = rf"1\.csv, column 'label': '{codes[1]}' is the same number as '{codes[0]}' \(.*0\.csv"
    with pytest.raises(InputError, match=message):
        load("0.csv", test="1.csv")
    for processes in (1, 2):
        with pytest.raises(InputError, match=message):
            load_apart(processes, source="{agent}.csv", agents=2)
    assert set(load("{agent}.csv", agents=2, text_columns=["label"]).schema.classes) == {*codes, "7"}
    assert load("0.csv", test="1.csv", task="regression").test.targets.tolist() == [float(codes[1]), 7]


def test_files_may_write_a_labels_marks_differently(load, write):
    data = load(write("a.csv", labelled(["-0.5", "1.5"])), test=write("b.csv", "x;label\n1;+1,5\n2; −0,5"))
    assert (data.schema.classes, data.test.targets.tolist()) == (("-0.5", "1.5"), [1, 0])


def test_large_whole_labels_in_parquet_do_not_merge(load, tmp_path):
    pd.DataFrame({"x": [1, 2, 3], "label": [7, 2**53, 2**53 + 1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 3, column 'label': .* is the same number"):
        load("a.parquet")


def test_whole_labels_may_be_spelled_in_several_ways(load, write):
    assert load(write("a.csv", labelled(["1", "+1", "1.0", "-1"]))).train.targets.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("labels", [range(9000, 90_000, 731), [*range(500, 600)] * 4, range(50)], ids=len)
def test_whole_measurements_are_not_classes(load, write, labels):
    source = write("a.csv", labelled(labels))
    with pytest.raises(InputError, match=r"column 'label'.*Set data\.task = .regression."):
        load(source)
    assert load(source, task="regression").train.targets.tolist() == list(labels)
    assert len(load(source, text_columns=["label"]).schema.classes) == len(set(labels))


def test_prices_with_a_currency_are_not_classes(load, write):
    with pytest.raises(InputError, match=r"'\$0' .* data\.task = .regression."):
        load(write("a.csv", labelled(f"${n}" for n in range(30))))


@pytest.mark.parametrize("labels", [[*range(100)] * 2, [*range(1000, 4000, 100)] * 10], ids=len)
def test_many_classes_are_still_classes(load, write, labels):
    assert len(load(write("a.csv", labelled(labels))).schema.classes) == len(set(labels))


def test_a_label_map_joins_a_test_files_spellings(load, write, caplog):
    keys = {
        "source": write("a.csv", labelled(["<=50K", ">50K"])),
        "test": write("b.csv", labelled([">50K.", "<=50K."])),
    }
    with pytest.raises(InputError, match=r"b\.csv, line 2.*data\.label_map"):
        load(**keys)
    data = load(**keys, label_map={"<=50k.": "<=50K", ">50K.": ">50K", "rich": ">50K"})
    assert (data.schema.classes, data.test.targets.tolist()) == (("<=50K", ">50K"), [1, 0])
    assert "no file has these labels of data.label_map: 'rich'" in caplog.text


def test_a_label_map_joins_classes_and_gives_numbers(load, write):
    grades = load(write("a.csv", labelled(["0", "2.0", "1", "3"])), label_map={"2": 1, "+3": 1})
    assert (grades.schema.classes, grades.train.targets.tolist()) == (("0", "1"), [0, 1, 1, 1])
    sparse = load(write("a.svm", "+1 1:1\n-1 1:2\n"), label_map={"1": "a", "-1": "b"})
    assert (sparse.schema.classes, sparse.train.targets.tolist()) == (("a", "b"), [0, 1])
    source = write("a.csv", labelled(["low", "High", "high"]))
    assert load(source, task="regression", label_map={"low": 0.5, "high": 2}).train.targets.tolist() == [0.5, 2, 2]
    with pytest.raises(InputError, match=r"line 3.*regression needs numbers, and this is 'High'"):
        load(source, task="regression", label_map={"low": 0.5})


def test_the_chosen_label_is_reported(load, write, caplog):
    source = write("a.csv", "x,y,activity\n1,0,walk\n2,1,run\n")
    load(source, label="activity")
    assert not caplog.messages
    load(source)
    assert "the column 'y' is taken as the label, because of its name. Set data.label" in caplog.text


def test_ids_among_the_inputs_are_reported(load, write, caplog):
    rows = "".join(f"{n},{n // 2},{n * 7 % 12 + 100},{n * n},{n * 7 % 5},{n / 4},{n % 2}\n" for n in range(12))
    source = write("a.csv", "Unnamed: 0,PatientId,ticket,serial,acid,time,label\n" + rows)
    assert load(source, label="label").schema.input_shape == (6,)
    assert "'Unnamed: 0', 'PatientId', 'ticket', 'serial'. To leave them out, list them in data.ignore" in caplog.text


def test_many_categories_with_digits_are_reported(load, write, caplog):
    load(write("a.csv", table("fee,label", [f"CHF {n}" for n in range(30)] * 2)))
    assert "the column 'fee' becomes 30 categories, such as 'CHF 0'" in caplog.text
