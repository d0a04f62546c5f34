import numpy as np
import pandas as pd
import pytest

from thinwire.errors import InputError

GAPS = "x,colour,label\n1,red,a\n{},blue,b\n5,{},b\n6,red,b\n"


@pytest.mark.parametrize("mark", ["", " ", "NA", "NaN", "n/a", "?", "null", "#N/A", "#DIV/0!", "None", "-", "."])
def test_a_gap_among_numbers_is_refused_dropped_or_filled(load, write, mark):
    source = write("a.csv", GAPS.format(mark, "red"))
    with pytest.raises(InputError, match=r"line 3, column 'x'.* lacks 1 of 4 values\. Set data\.missing") as refusal:
        load(source)
    assert "text_columns" not in str(refusal.value)
    assert load(source, missing="drop").train.inputs.tolist() == [[1, 1], [5, 1], [6, 1]]
    assert load(source, missing="fill").train.inputs[:, 0].tolist() == [1, 4, 5, 6]


@pytest.mark.parametrize("mark", ["", "?", "NA"])
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_gaps_are_counted_and_their_fill_is_kept(load, write, tmp_path, caplog, mark, name):
    pd.read_csv(tmp_path / write("a.csv", GAPS.format("", mark))).to_parquet(tmp_path / "a.parquet")
    filled, dropped = (load(name, label="label", missing=missing) for missing in ("fill", "drop"))
    assert filled.train.inputs.tolist() == [[1, 0, 0, 1], [4, 0, 1, 0], [5, 1, 0, 0], [6, 0, 0, 1]]
    assert filled.schema.to_json()["fill"] == {"x": 4, "colour": "(missing)"}
    assert filled.schema.categories == {"colour": ("(missing)", "blue", "red")}
    assert (dropped.train.inputs.tolist(), dropped.schema.fill) == ([[1, 1], [6, 1]], {})
    counts = f"{name} lacks 2 values (1 in 'x', 1 in 'colour')."
    assert caplog.messages == [f"{counts} They are filled", f"{counts} Rows dropped: 2"]


def test_a_row_without_its_label_or_site_cannot_be_filled(load, write, caplog):
    data = load(write("a.csv", "s,x,y\nA,1,0\nA,90,\n,80,1\nB,,1\nB,3,0\n"), site="s", missing="fill")
    assert (data.train.inputs.tolist(), data.train.targets.tolist()) == ([[1], [2], [3]], [0, 1, 0])
    assert "Rows dropped: 2, for want of a label or site" in caplog.text


def test_a_test_file_is_filled_from_the_training_rows(load, write):
    test = write("b.csv", "x,colour,label\n,,a\n1000,,b\n")
    data = load(write("a.csv", GAPS.format(4, "red")), test=test, missing="fill")
    assert data.test.inputs.tolist() == [[4, 1, 0, 0], [1000, 1, 0, 0]]


def test_held_out_rows_reach_neither_the_fill_nor_the_scaling(load, write):
    source = write("a.csv", "x,y\n" + "".join(f"{2**n if n % 3 else ''},{n}\n" for n in range(20)))
    keys = {"task": "regression", "missing": "fill", "test_share": 0.5, "agents": 2}
    data = load(source, **keys)
    mean = np.mean([2**n for n in data.train.targets if n % 3])
    for rows in (data.train, data.test):
        assert rows.inputs[:, 0].tolist() == pytest.approx([2**n if n % 3 else mean for n in rows.targets])
    assert load(source, standardize=True, **keys).schema.mean == pytest.approx([mean])


@pytest.mark.parametrize("keys", [{}, {"test_share": 0.3}, {"test": "{agent}.csv"}, {"test": "0.csv"}])
def test_sites_share_one_fill_for_any_number_of_processes(load_apart, write, keys):
    write("0.csv", "x,colour,label\n0.1371,red,a\n,blue,b\n7.7713,red,b\n")
    write("1.csv", "x,colour,label\nNA,red,a\nNA,red,b\n")
    write("2.csv", "x,colour,label\n3.1917,,a\n0.7193,,a\n9.1379,,b\n")
    keys = {"source": "{agent}.csv", "agents": 3, "missing": "fill", "min_rows": 1, **keys}
    ([one], _), *others = (load_apart(processes, **keys) for processes in (1, 2, 3))
    for parts, sent in others:
        assert all(part.schema == one.schema for part in parts)
        assert np.array_equal(np.concatenate([part.train.inputs for part in parts]), one.train.inputs)
        assert "9.1379" not in sent
    assert one.train.inputs[-1, 1:].tolist() == [1, 0, 0]
    if "test_share" not in keys:
        assert one.schema.fill["x"] == pytest.approx(np.mean([0.1371, 7.7713, 3.1917, 0.7193, 9.1379]))


@pytest.mark.parametrize(
    ("text", "missing", "message"),
    [
        ("x,z,y\n,1,0\n,2,1\n", "fill", "no training row has a value in the column 'x'"),
        ("x,z,y\n,1,0\n,2,1\n", "drop", "every row is dropped.*'x' alone lacks 2"),
        ("x,y\n1,0\n,1\ninf,1\n", "fill", "line 4, column 'x': 'inf' is not a number"),
        ("x,y\n1,0\n,1\nold,1\n", "drop", "line 4, column 'x': 'old' is not a number"),
        ("x,y\n,0\nred,0\nRed.,1\n", "drop", "line 4, column 'x': 'Red.' is another spelling"),
        ("1 1:1\n0 1:2\n", "drop", "data.missing are for tables"),
    ],
)
def test_what_no_setting_of_missing_excuses(load, write, text, missing, message):
    with pytest.raises(InputError, match=message):
        load(write("a.txt", text), missing=missing)
