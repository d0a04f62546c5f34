import pytest
from data.tables import CLEAN, FORMS, assert_clean

from thinwire.errors import InputError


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
