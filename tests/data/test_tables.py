import gzip

import pandas as pd
import pytest

from thinwire import memory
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
    "no final newline": CLEAN.strip(),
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
    for keys in ({}, {"encoding": "windows-1251"}):
        assert load(write("a.csv", text), **keys).schema.classes == ("больной пациент", "здоровый пациент")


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
