"""Tables that spell one thing in several ways, and tables that mean different things."""

from string import ascii_letters

import numpy as np
import pytest
from data.tables import labelled, repeated, table

from thinwire.data import DataSettings, load_data
from thinwire.errors import InputError

SPELLINGS = [("4", "4.0"), ("-4", "-4,00"), ("East", "EAST"), ("day care", "day\xa0care"), ("a b", "a  b"), ("F", "f")]


def site(*cells):
    return table("x,label", cells * 6)


@pytest.mark.parametrize(("one", "other"), SPELLINGS)
def test_spellings_are_one_category_in_a_file_and_across_sites(load, load_sites, write, one, other):
    alone = load(write("a.csv", table("x,label", [one, one, other, "zz"])), text_columns=["x"])
    assert (alone.schema.categories["x"], alone.train.inputs[:, 0].tolist()) == ((one, "zz"), [1, 1, 1, 0])
    across = load_sites(site(one, "zz"), site(other, "zz"), text_columns=["x"])
    assert across.schema.categories["x"] == (one, "zz", "(other)")
    assert across.train.inputs[:, 0].tolist() == [1, 0] * 12


@pytest.mark.parametrize(("one", "other"), SPELLINGS)
def test_spellings_are_one_class(load_sites, one, other):
    tables = [repeated("x,label", {f'1,"{label}"': 1, "2,zz": 1}) for label in (one, other)]
    data = load_sites(*tables, text_columns=["label"])
    assert (data.schema.classes, data.train.targets.tolist()) == ((one, "zz"), [0, 1, 0, 1])


@pytest.mark.parametrize("codes", [("250.1", "250.10"), ("038", "38"), ("1", "1,000")])
def test_codes_that_differ_in_their_digits_stay_apart(load, write, codes):
    assert load(write("a.csv", table("x,label", codes)), text_columns=["x"]).schema.categories["x"] == codes


def test_the_letters_of_an_alphabet_and_stated_classes_stay_apart(load, write):
    assert len(load(write("a.csv", labelled(ascii_letters))).schema.classes) == 52
    assert load(write("a.csv", labelled("aAa")), classes=["a", "A"]).train.targets.tolist() == [0, 1, 0]


def test_a_test_files_sites_may_be_spelt_otherwise(load, write):
    source = write("a.csv", "s,x,label\nNorth,1,a\nSouth,2,b\nNORTH,3,b")
    data = load(source, site="s", test=write("b.csv", "s,x,label\nsouth,1,A"))
    assert (data.schema.sites, data.train.sizes.tolist(), data.test.sizes.tolist()) == (
        ("North", "South"),
        [2, 1],
        [0, 1],
    )


def test_a_site_with_its_own_words_is_refused_until_the_dictionary_settles_it(load_sites):
    tables = site("no", "yes"), site("no", "yes"), site("FALSE", "TRUE")
    with pytest.raises(InputError, match=r"site-2\.csv, column 'x': it has 'FALSE', 'TRUE'.*map.*categories"):
        load_sites(*tables)
    mapped = load_sites(*tables, dictionary={"x": {"map": {"false": "no", "true": "yes"}}})
    assert mapped.train.inputs.tolist() == [[1, 0, 0], [0, 1, 0]] * 18
    listed = load_sites(*tables, dictionary={"x": {"categories": ["no", "yes", False, True]}})
    assert listed.train.inputs.sum(0).tolist() == [12, 12, 6, 6]


def test_shared_gaps_are_no_shared_value(load_sites):
    with pytest.raises(InputError, match="shares none"):
        load_sites(site("no", "yes", ""), site("N", "Y", ""), missing="fill")


@pytest.mark.parametrize("values", [["a", "b", "c"], ["ab", "bc", "cd"], ["ab"]], ids="-".join)
def test_sites_may_have_some_of_the_categories(load_sites, values):
    assert set(load_sites(*(site(*own) for own in values)).schema.categories["x"]) == {*"".join(values), "(other)"}


@pytest.mark.parametrize("labels", [["ny", "ny", "FT"], ["ny", "FT", "FT", "ny"], ["01", "23"], ["ny", "FT", "01"]])
def test_sites_with_other_pairs_of_classes_are_refused_until_they_are_stated(load_sites, labels):
    with pytest.raises(InputError, match=r"has the classes .*data\.label_map.*data\.classes"):
        load_sites(*map(labelled, labels))
    classes = tuple(sorted(set("".join(labels))))
    assert load_sites(*map(labelled, labels), classes=classes).schema.classes == classes


def test_a_label_map_joins_the_pairs(load_sites):
    assert load_sites(labelled("ny"), labelled("FT"), label_map={"f": "n", "t": "y"}).schema.classes == ("n", "y")


@pytest.mark.parametrize("labels", [["a", "b", "c", "d"], ["ab", "bc", "cd"], ["ab", "c"], ["01", "23", "45"]])
def test_sites_may_have_some_of_the_classes(load_sites, labels):
    assert load_sites(*map(labelled, labels)).schema.classes == tuple(sorted(set("".join(labels))))


@pytest.mark.parametrize("keys", [{}, {"standardize": True}])
@pytest.mark.parametrize("factor", [10, 1000, 0.001])
def test_a_column_in_other_units_is_refused(load_sites, factor, keys):
    masses = np.array([2.9, 3.3, 3.7])
    with pytest.raises(InputError, match=r"'x' seems to be in other units.*site-[01]\.csv.*range"):
        load_sites(site(*masses), site(*masses * factor), **keys)
    assert load_sites(site(*masses), site(*masses * factor), dictionary={"x": {"range": [0, 4000]}}, **keys).agents == 2


@pytest.mark.parametrize("values", [(26, 30, 33), (-900, 100, 1000), (0, 0, 0)])
def test_means_that_differ_less_or_lie_near_zero_are_the_same_units(load_sites, values):
    assert load_sites(site(2.9, 3.3, 3.7), site(*values)).train.inputs[-3:, 0].tolist() == list(values)


@pytest.mark.parametrize("source", ["{agent}.csv", "{site}.csv"])
@pytest.mark.parametrize("key", ["ignore", "text_columns", "dictionary"])
def test_a_named_column_must_be_at_some_site(write, tmp_path, key, source):
    write("0.csv", "dose,label\n1,a\n2,b")
    write("1.csv", "dose,note,label\n1,x,a\n2,y,b")

    def load(**keys):
        return load_data(DataSettings(source=source, **{"ignore": ["Note"]} | keys), tmp_path, 0, sites=["0", "1"])

    assert load().schema.columns == ("dose",)
    names = {"ignore": ["note", "dsoe"], "text_columns": ["dsoe"], "dictionary": {"dsoe": {"range": [0, 1]}}}
    with pytest.raises(InputError, match=f"no site has a column that data.{key} names.*'dsoe'. Did you mean 'dose'"):
        load(**{key: names[key]})


@pytest.mark.parametrize("gaps", [[""], ["NA"], ["?"], ["-"], ["."], ["None"], ["none", "--", "", "NaN"]], ids=str)
def test_a_column_of_gaps_is_as_the_other_sites_have_it(load_sites, gaps):
    for tables in ([site(1, 3), site(*gaps)], [site(*gaps), site(1, 3)]):
        data = load_sites(*tables, missing="fill")
        assert (data.schema.categories, set(data.train.inputs.ravel())) == ({}, {1, 2, 3})
    assert {"no", "yes"} < set(load_sites(site("no", "yes"), site(*gaps), missing="fill").schema.categories["x"])
    with pytest.raises(InputError, match=r"site-1\.csv.*column 'x'.*data\.missing"):
        load_sites(site(1, 3), site(*gaps))


def test_rare_text_at_one_site_does_not_pass_for_a_gap(load_sites):
    with pytest.raises(InputError, match=r"site-1\.csv, line 8, column 'x': 'high' is text"):
        load_sites(site(1, 3), table("x,label", ["-"] * 6 + ["high"]), missing="fill")
