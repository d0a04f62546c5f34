"""What leaves a site that has its own file."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from data.tables import repeated
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thinwire.data import DataSettings, load_data, preview_facts
from thinwire.errors import InputError

HEADER = "age,ward,label"
USUAL_NAMES = repeated(HEADER, {"30,east,no": 6, "50,west,yes": 5})


def column_sent(load_sites, agent, name):
    (message,) = load_sites.sent
    return next(column for column in message["files"][agent]["columns"] if column["name"] == name)


def test_a_value_that_no_site_names_becomes_other_and_its_site_is_told(load_sites, caplog):
    rare = repeated(HEADER, {"30,east,no": 8, "40,west,yes": 2, "50,isolation,yes": 4})
    data = load_sites(USUAL_NAMES, rare, label="label")
    assert data.schema.categories == {"ward": ("east", "west", "(other)")}
    assert data.train.inputs[11:, 1:].sum(0).tolist() == [8, 2, 4]
    assert column_sent(load_sites, 1, "ward") == {"name": "ward", "categories": ["east"]}
    (note,) = caplog.messages
    assert "site-1.csv, column 'ward': 4 of 14 rows have a value that no site named" in note


@pytest.mark.parametrize(
    ("further_rows", "keys", "is_refused"),
    [
        ({}, {}, True),
        ({}, {"text_columns": ["ward"]}, False),
        ({"30,east,no": 30}, {}, False),
        ({"30,?,no": 30}, {}, True),
    ],
)
def test_people_with_many_rows_each_are_not_named(load_sites, further_rows, keys, is_refused):
    visits = repeated(HEADER, {f"40,Smith {initial},yes": 6 for initial in "ABCDEFGHIJKLMNOP"} | further_rows)
    with pytest.raises(InputError, match="may identify people who have several rows") if is_refused else nullcontext():
        load_sites(visits, visits, missing="fill", classes=["no", "yes"], **keys)
    assert ("Smith" in str(load_sites.sent)) != is_refused


def test_spellings_count_together_and_only_the_commonest_is_sent(load_sites):
    load_sites(repeated(HEADER, {"30,EAST,no": 1, "40,East,yes": 3, "50,east,yes": 1}))
    assert column_sent(load_sites, 0, "ward")["categories"] == ["East"]


@pytest.mark.parametrize(("rare_rows", "is_refused"), [(10, False), (11, True)])
@pytest.mark.parametrize("keys", [{}, {"text_columns": ["ward"]}])
def test_a_column_of_mostly_rare_values_is_refused_before_anything_is_sent(load_sites, rare_rows, is_refused, keys):
    rare = {f"40,{name},yes": 1 for name in "ABCDEFGHIJK"[:rare_rows]}
    tables = USUAL_NAMES, repeated(HEADER, {"30,east,no": 10} | rare)
    if not is_refused:
        assert load_sites(*tables, **keys).train.inputs[:, -1].sum() == rare_rows
        return
    with pytest.raises(InputError, match=r"site-1\.csv, column 'ward': 11 of 21 rows.*data\.ignore.*data\.dictionary"):
        load_sites(*tables, **keys)
    assert load_sites.sent == []
    listed = {"ward": {"categories": ["east", "west", *"ABCDEFGHIJK"]}}
    assert load_sites(*tables, dictionary=listed, **keys).schema.input_shape == (14,)


def test_labels_that_differ_in_every_row_are_not_sent_as_classes(load_sites):
    prices = repeated("x,label", {f"1,{1000 + 37 * row}": 1 for row in range(30)})
    with pytest.raises(InputError, match=r"30 different labels in 30 rows.*data\.classes"):
        load_sites(prices, prices)
    assert load_sites.sent == []


def test_a_site_with_few_numbers_sends_no_statistic_of_them(load_sites):
    few = repeated(HEADER, {"7777,east,no": 4, ",east,yes": 6})
    data = load_sites(USUAL_NAMES, few, missing="fill", standardize=True)
    assert column_sent(load_sites, 1, "age") == {"name": "age"}
    assert data.schema.fill["age"] == data.schema.mean[0] == pytest.approx((6 * 30 + 5 * 50) / 11)


def test_held_out_rows_do_not_count_towards_a_statistic(load_sites):
    load_sites(USUAL_NAMES, repeated(HEADER, {"30,east,no": 5}), standardize=True, test_share=0.2)
    assert column_sent(load_sites, 1, "age") == {"name": "age"}
    assert column_sent(load_sites, 1, "ward") == {"name": "ward", "categories": ["east"]}


@pytest.mark.parametrize("keys", [{"missing": "fill"}, {"standardize": True}])
def test_a_column_that_no_site_has_enough_of_needs_a_range(load_sites, keys):
    small = "age,label\n30,no\n50,yes"
    with pytest.raises(InputError, match=r"no site has 5 training values in the column 'age'.*data\.ignore.*range"):
        load_sites(small, small, **keys)
    data = load_sites(small, small, dictionary={"age": {"range": [30, 70]}}, **keys)
    assert data.train.inputs.ravel().tolist() == [-1, 0, -1, 0]


def test_scaling_does_not_reveal_a_value_that_only_another_site_names(load_sites):
    """The site with two such rows must say just what it would say without them."""
    for wards in ({"30,east,no": 7, "30,west,no": 2}, {"30,east,no": 9}):
        load_sites(USUAL_NAMES, repeated(HEADER, wards), standardize=True)
    assert load_sites.sent[0] == load_sites.sent[1]


def test_without_rare_values_the_inputs_are_filled_and_standardised_exactly(load_sites):
    other = repeated(HEADER, {"20,east,no": 7, ",west,yes": 5, "45,,yes": 6})
    inputs = load_sites(USUAL_NAMES, other, missing="fill", standardize=True).train.inputs
    np.testing.assert_allclose(inputs.mean(0), 0, atol=1e-12)
    np.testing.assert_allclose(inputs.std(0), [1, 1, 1, 1, 0])


def test_stated_classes_do_not_travel(load_sites):
    codes = [repeated("x,label", {"1,4711": 5, f"2,{rare}": 1}) for rare in (4712, 4713)]
    data = load_sites(*codes, classes=[4712, 4711], label_map={"4713": 4712})
    assert (data.schema.classes, data.train.targets.tolist()) == (("4712", "4711"), [1, 1, 1, 1, 1, 0] * 2)
    assert "471" not in json.dumps(load_sites.sent)
    with pytest.raises(InputError, match=r"site-1\.csv, line 7, column 'label': data\.classes lacks the label '4713'"):
        load_sites(*codes, classes=[4712, 4711])


def test_a_column_that_the_dictionary_describes_gives_nothing_away(load_sites):
    dictionary = {"age": {"range": [0, 100]}, "ward": {"categories": ["east", "west"]}}
    load_sites(USUAL_NAMES, dictionary=dictionary, missing="fill", standardize=True)
    assert load_sites.sent[0]["files"][0]["columns"] == [{"name": "age"}, {"name": "ward"}]


@pytest.mark.parametrize("source", ["site-{agent}.csv", "site-0.csv"])
def test_a_sites_own_test_file_keeps_its_rare_values_too(load_apart, write, source):
    for agent in range(2):
        write(f"site-{agent}.csv", USUAL_NAMES)
        write(f"test-{agent}.csv", repeated(HEADER, {"61,hospice,no": 1}))
    parts, sent = load_apart(2, source=source, test="test-{agent}.csv", agents=2)
    assert parts[1].test.inputs.tolist() == [[61, 0, 0, 1]]
    assert "hospice" not in sent


@pytest.mark.parametrize("suffix", ["npz", "svm"])
def test_a_site_with_few_rows_of_an_array_sends_no_moments(load_apart, write, tmp_path, suffix):
    for agent, values in enumerate([[1.0, 3.0] * 3, [7777.0, 7777.0]]):
        np.savez(tmp_path / f"{agent}.npz", x=np.array([[value, 0] for value in values]), y=np.arange(len(values)) % 2)
        write(f"{agent}.svm", "".join(f"{row % 2} {1 + agent}:{value}\n" for row, value in enumerate(values)))
    keys = {"source": "{agent}." + suffix, "agents": 2, "standardize": True}
    parts, sent = load_apart(2, **keys)
    assert parts[1].schema.scale == (1, 1)
    assert parts[1].schema.mean == ((2, 0) if suffix == "npz" else (0, 0))
    assert "777" not in sent
    with pytest.raises(InputError, match="no site has 7 training rows"):
        load_apart(2, min_rows=7, **keys)


WARDS = st.dictionaries(st.sampled_from(["amber", "birch", "cedar", "delta"]), st.integers(1, 7))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25, derandomize=True)
@given(st.lists(WARDS, min_size=2, max_size=3), st.integers(2, 6), st.sampled_from([0, 0.2]))
def test_no_rare_value_path_or_small_count_is_sent_by_any_process(load_apart, write, tmp_path, sites, fewest, share):
    for agent, wards in enumerate(sites):
        rows = {"30,main,no": 15, "50,main,yes": 15, ",main,yes": 1} | {f"40,{ward},no": n for ward, n in wards.items()}
        write(f"private/ward-list-{agent}.csv", repeated(HEADER, rows))
    keys = {"source": "private/ward-list-{agent}.csv", "agents": len(sites), "min_rows": fewest, "test_share": share}
    keys |= {"missing": "fill", "standardize": True}
    [alone], text = load_apart(1, **keys)
    for wards, file in zip(sites, json.loads(text)["files"], strict=True):
        assert {ward for ward in wards if ward in json.dumps(file)} == {w for w, n in wards.items() if n >= fewest}
        counts = file["columns"][1]["counts"].values()
        assert min(counts) >= fewest
        assert sum(counts) == file["training_rows"]
    parts, sent = load_apart(len(sites), **keys)
    assert not any(part in sent for part in ("private", "ward-list", tmp_path.name))
    assert all(part.schema == alone.schema for part in parts)
    assert np.array_equal(np.concatenate([part.train.inputs for part in parts]), alone.train.inputs)


@pytest.mark.parametrize("keys", [{}, {"missing": "fill", "standardize": True, "test_share": 0.2}, {"test": "b.csv"}])
def test_a_preview_is_all_that_is_sent(write, tmp_path, keys):
    write("b.csv", repeated(HEADER, {"30,east,no": 8, "41,west,yes": 7, "50,isolation,yes": 1}))
    chosen = DataSettings(source="{site}.csv", **keys)
    sent = []

    def gather(value):
        sent.append(value)
        return [value]

    load_data(chosen, tmp_path, 3, lambda _: range(1, 2), gather, ["a", "b"])
    assert sent == [{"rules": 2, "files": preview_facts(chosen, tmp_path, 3, ["a", "b"], "b").facts}]


@pytest.mark.parametrize(("outlier", "is_refused"), [(99999, True), (-9999, True), (120, False)])
def test_a_variance_that_rests_on_one_value_is_not_sent(load_sites, outlier, is_refused):
    ages = {f"{age},east,{label}": 1 for age in range(30, 60) for label in ("no", "yes")}
    tables = repeated(HEADER, ages), repeated(HEADER, ages | {f"{outlier},east,no": 1})
    if is_refused:
        with pytest.raises(InputError, match=f"site-1.csv, column 'age': a few values, such as {outlier},"):
            load_sites(*tables, standardize=True)
        assert not load_sites.sent
    keys = {"dictionary": {"age": {"missing": [outlier]}}, "missing": "fill"} if is_refused else {}
    assert 8 < load_sites(*tables, standardize=True, **keys).schema.scale[0] < 12


@pytest.mark.parametrize("classes", [None, ["no", "yes", "kuru"]])
def test_a_site_is_told_if_the_name_of_a_rare_class_leaves_it(load_sites, caplog, classes):
    load_sites(USUAL_NAMES, USUAL_NAMES + "\n40,east,kuru", label="label", classes=classes)
    is_told = "site-1.csv: fewer than 5 rows have the class 'kuru'" in caplog.text
    assert is_told == ("kuru" in json.dumps(load_sites.sent)) == (classes is None)
