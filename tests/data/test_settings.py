import subprocess
import sys

import pytest
from pydantic import ValidationError

from thinwire.data import DataSettings, read_text
from thinwire.errors import InputError


def test_importing_loads_no_heavy_library():
    code = "import sys, thinwire.data; print({'torch', 'pandas', 'sklearn', 'pyarrow', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_names_ignore_letter_case_and_paths_do_not():
    settings = DataSettings(source="MNIST", partition="By-Class", test="A9A.T", task="Classification")
    assert (settings.source, settings.partition, settings.test) == ("mnist", "by-class", "a9a.t")
    assert DataSettings(source="Mine.csv").source == "Mine.csv"


def test_a_site_column_implies_by_user():
    assert DataSettings(source="a.csv", site="s").partition == "by-user"
    assert DataSettings(source="a.csv", site="s", partition="iid").partition == "iid"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"partition": "by-clas"}, "Did you mean 'by-class'"),
        ({"partition": "dirichlet"}, "needs an ALPHA"),
        ({"partition": "dirichlet:-1"}, "needs an ALPHA"),
        ({"partition": "dirichlet:1", "task": "regression"}, "regression has none"),
        ({"agents": 0}, "greater than or equal to 1"),
        ({"test": "b.csv", "test_share": 0.2}, "Remove one"),
        ({"test": "b.py:f"}, "or neither"),
        ({"encoding": "klingon"}, "unknown encoding"),
        ({"classes": 3, "task": "regression"}, "regression has no classes"),
        ({"classes": ["a", "a"]}, "listed twice"),
        ({"min_rows": 0}, "greater than or equal to 1"),
        ({"columns": ["a", "A"]}, "empty or repeated"),
        ({"missing": "guess"}, "'refuse', 'drop' or 'fill'"),
        ({"lable": "y"}, "Extra inputs"),
    ],
)
def test_bad_settings(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings(source="a.csv", **keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, write, encoding, newline):
    text = 'steps = 10\nlabel = "Größe in Málaga, café"\n'
    assert read_text(tmp_path / write("a.toml", text.replace("\n", newline).encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "€5", "°C", "m²", "Malmö", "Niño", "d’Or", "BMI"])
def test_one_accent_among_numbers_is_enough(tmp_path, write, encoding, word):
    numbers = "1,5;0\n2,5;1\n"
    for text in (f"x,y\n1,{word}\n", f"{word};y\n" + 200 * numbers, 20_000 * numbers + word):
        assert read_text(tmp_path / write("a.csv", text.encode(encoding))) == text


def test_unreadable_text(tmp_path, write):
    with pytest.raises(InputError, match=r"gone\.toml does not exist"):
        read_text(tmp_path / "gone.toml")
    with pytest.raises(InputError, match="cannot be read"):
        read_text(tmp_path)
    with pytest.raises(InputError, match="not text in a known encoding"):
        read_text(tmp_path / write("a.bin", bytes(range(32)) * 9))
    with pytest.raises(InputError, match="line 2: this is not utf-8"):
        read_text(tmp_path / write("a.txt", b"a\n\xe9\n"), "utf-8")
