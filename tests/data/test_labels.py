import pandas as pd
import pytest
from data.tables import labelled

from thinwire.errors import InputError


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
