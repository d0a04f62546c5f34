import pandas as pd
import pytest
from data.tables import table
from pydantic import ValidationError

from thinwire.data import DataSettings, Schema, load_data
from thinwire.errors import InputError

DICTIONARY = {
    "Age": {"range": [20, 80]},
    "chol": {"range": [0, 500], "missing": [0]},
    "cp": {"categories": [4, 1, 2.5]},
    "smoker": {"categories": ["no", "yes"], "map": {"FALSE": "no", "TRUE": "yes"}},
}
ROWS = "age,chol,cp,smoker,label\n20,0.0,4.0,true,a\n65,375,1,No,b\n95,125,2.50,?,b\n,500,,FALSE,a\n"
INPUTS = [[-1, 0, 1, 0, 0, 0, 1], [0.5, 0.5, 0, 1, 0, 1, 0], [1, -0.5, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 1, 0]]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "commas.csv", "a.parquet", "a.xlsx"])
def test_every_key_in_every_kind_of_table(load, write, tmp_path, caplog, name, standardize):
    frame = pd.read_csv(tmp_path / write("a.csv", ROWS))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    write("commas.csv", ROWS.replace(",", ";").replace(".", ","))
    data = load(name, dictionary=DICTIONARY, missing="fill", standardize=standardize)
    assert data.train.inputs.tolist() == INPUTS
    assert data.schema.categories == {"cp": ("4", "1", "2.5"), "smoker": ("no", "yes")}
    assert (data.schema.fill["age"], data.schema.fill["chol"]) == (50, 250)
    assert Schema.from_json(data.schema.to_json()) == data.schema
    assert "column 'age': 1 of 4 values lie outside the range 20 to 80" in caplog.text


def test_sites_get_the_inputs_that_one_file_gets(load_sites):
    data = load_sites(ROWS, ROWS, dictionary=DICTIONARY, missing="fill", standardize=True)
    assert data.train.inputs.tolist() == INPUTS * 2


def test_codes_for_a_gap_follow_data_missing(load, write):
    keys = {"source": write("a.csv", table("x,label", ["1", "-9.0", "Not  done", "4", "<5"]))}
    keys["dictionary"] = {"x": {"missing": [-9, "not done"], "map": {"<5": 2.5}}}
    assert load(missing="drop", **keys).train.inputs.ravel().tolist() == [1, 4, 2.5]
    assert load(missing="fill", **keys).train.inputs.ravel().tolist() == [1, 2.5, 2.5, 4, 2.5]
    with pytest.raises(InputError, match=r"line 3, column 'x': '-9\.0' is a missing value"):
        load(**keys)


@pytest.mark.parametrize("categories", [("mA", "MA"), ("4", "4.0"), ("NA", "N/A"), ("yes", "yes.")])
def test_listed_categories_stay_apart_and_are_no_gaps(load, write, categories):
    data = load(write("a.csv", table("x,label", categories[::-1])), dictionary={"x": {"categories": categories}})
    assert data.train.inputs.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("cells", "dictionary", "message"),
    [
        (["1", "5"], {"x": {"categories": [1, 2]}}, "line 3, column 'x': '5' is none of the categories"),
        (["mA", "ma"], {"x": {"categories": ["mA", "MA"]}}, "line 3, column 'x': 'ma' is none of the categories"),
        (["3", "3100", "2900"], {"x": {"range": [0, 6]}}, "line 3, column 'x': 3100 is outside .* 2 of 3 values"),
        (["low", "high"], {"x": {"range": [0, 6]}}, "line 2, column 'x': the model takes a number here"),
        (["1", "2"], {"xx": {"range": [0, 6]}}, "data.dictionary names an unknown column 'xx'"),
        (["1", "2"], {"label": {"categories": [0, 1]}}, "is for inputs.*data.classes"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_before_anything_is_sent(
    load, load_sites, write, cells, dictionary, message
):
    with pytest.raises(InputError, match=message):
        load(write("a.csv", table("x,label", cells)), dictionary=dictionary)
    if "xx" not in dictionary:  # which only all sites together can tell
        with pytest.raises(InputError, match=message):
            load_sites(table("x,label", cells), dictionary=dictionary)
        assert load_sites.sent == []


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"range": [5, 5]}, "the lower one first"),
        ({"range": [5]}, "two ends"),
        ({"range": [0, float("inf")]}, "finite"),
        ({"range": [0, 1], "categories": [0, 1]}, "Remove one"),
        ({"categories": []}, "at least 1"),
        ({"categories": [1, "1"]}, "listed twice"),
        ({"categories": [1, 9], "missing": [9]}, "both in categories and in missing"),
        ({"rnage": [0, 1]}, "Did you mean 'range'"),
        ([0, 1], "must be a table"),
    ],
)
def test_bad_entries(entry, message):
    with pytest.raises(ValidationError, match=f"entry of 'x'.*{message}"):
        DataSettings(source="a.csv", dictionary={"x": entry})


def test_training_on_takes_the_saved_dictionary(load, write, tmp_path):
    saved = load(write("a.csv", ROWS), dictionary=DICTIONARY, missing="fill").schema

    def train_on(text, **dictionary):
        settings = DataSettings(source=write("b.csv", text), agents=1, partition="contiguous", missing="fill")
        return load_data(DataSettings(**dict(settings) | {"dictionary": dictionary}), tmp_path, 0, saved=saved)

    assert train_on(ROWS).schema == saved
    assert train_on(ROWS).train.inputs.tolist() == INPUTS
    assert train_on(ROWS, **DICTIONARY).train.inputs.tolist() == INPUTS
    german = ROWS.replace("true", "ja").replace("FALSE", "nein")
    assert train_on(german, SMOKER={"map": {"ja": "yes", "nein": "no"}}).train.inputs.tolist() == INPUTS
    with pytest.raises(InputError, match="'age' another range or other categories than the saved model"):
        train_on(ROWS, age={"range": [0, 100]})


def test_four_hospitals_tables_of_heart_disease(real_data, write, load_sites):
    tables = [path.read_text() for path in sorted((real_data / "heart").glob("processed.*.data"))]
    columns = [
        "age",
        "sex",
        "cp",
        "trestbps",
        "chol",
        "fbs",
        "restecg",
        "thalach",
        "exang",
        "oldpeak",
        "slope",
        "ca",
        "thal",
        "num",
    ]
    dictionary = {"chol": {"range": [0, 500], "missing": [0]}, "thal": {"categories": [3, 6, 7]}}
    keys = {"columns": columns, "label": "num", "text_columns": ["cp"], "missing": "fill", "standardize": True}
    data = load_sites(*tables, dictionary=dictionary, **keys)
    assert data.schema.categories == {"cp": ("1", "2", "3", "4", "(other)"), "thal": ("3", "6", "7")}
    assert data.train.sizes.tolist() == [303, 294, 123, 200]
    assert not data.train.inputs[597:720, data.schema.places()["chol"]].any()  # Zürich writes 0 for every gap
