import numpy as np
import pytest

from thinwire.errors import InputError

SITES = [
    "x,colour,label\n0.1371,red,cat\n7.7713,red,dog\n3.1917,blue,cat\n",
    "Label;X;Colour\ndog;1000,3571;green\ndog;-2,9173;red\ndog;5,5171;red\n",
    "colour,x,label\nblue,0.7193,emu\nblue,9.1379,cat\nred,4.3791,emu\nred,1.9731,dog\n",
]


def contents(parts, split):
    rows = [getattr(part, split) for part in parts]
    inputs = [r.inputs if isinstance(r.inputs, np.ndarray) else r.inputs.toarray() for r in rows]
    return [np.concatenate(arrays).tolist() for arrays in (inputs, [r.targets for r in rows], [r.sizes for r in rows])]


@pytest.fixture
def sites(write):
    for agent, text in enumerate(SITES):
        write(f"site-{agent}.csv", text)


@pytest.mark.usefixtures("sites")
@pytest.mark.parametrize(
    "keys",
    [
        {"source": "site-{agent}.csv", "test_share": 0.3},
        {"source": "site-{agent}.csv", "test": "site-{agent}.csv"},
        {"source": "site-2.csv", "test": "site-{agent}.csv"},
        {"source": "breast-cancer", "test_share": 0.3, "partition": "dirichlet:0.5"},
    ],
)
def test_the_number_of_processes_changes_no_bit(load_apart, keys):
    one, *others = (load_apart(processes, agents=3, standardize=True, min_rows=1, **keys)[0] for processes in (1, 2, 3))
    for parts in others:
        assert all(part.schema == one[0].schema and not part.shared_test for part in parts)
        assert contents(parts, "train") == contents(one, "train")
        assert contents(parts, "test") == contents(one, "test")


def test_sites_that_share_no_disk_agree_without_sending_rows(load_apart, write, tmp_path):
    folders = [(tmp_path / write(f"host{a}/site-{a}.csv", text)).parent for a, text in enumerate(SITES)]
    parts, sent = load_apart(3, folders, source="site-{agent}.csv", agents=3, standardize=True, min_rows=1)
    schema = parts[1].schema
    assert (schema.classes, schema.categories) == (("cat", "dog", "emu"), {"colour": ("blue", "green", "red")})
    assert parts[1].train.targets.tolist() == [1, 1, 1]
    x = np.array([0.1371, 7.7713, 3.1917, 1000.3571, -2.9173, 5.5171, 0.7193, 9.1379, 4.3791, 1.9731])
    np.testing.assert_allclose(np.array(contents(parts, "train")[0])[:, 0], (x - x.mean()) / x.std())
    assert not any(str(value) in sent for value in x)


def test_libsvm_sites_agree_on_width_and_index_base(load_apart, write):
    write("0.svm", "1 1:5\n")
    write("1.svm", "-1 0:6 2:7\n")
    parts, _ = load_apart(2, source="{agent}.svm", agents=2)
    assert contents(parts, "train") == [[[0, 5, 0], [6, 0, 7]], [1, 0], [1, 1]]


@pytest.mark.usefixtures("sites")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,label\n1,cat\n", r"site-1\.csv lacks the column 'colour' that .*site-0\.csv has"),
        ("x,colour,label\nbig,red,cat\n", r"site-1\.csv, column 'x': this is text, but .*site-0\.csv has numbers"),
        ("x,colour,label\n1,red,Cat.\n", "is another spelling"),
    ],
)
def test_sites_that_disagree(load_apart, write, text, message):
    write("site-1.csv", text)
    with pytest.raises(InputError, match=message):
        load_apart(3, source="site-{agent}.csv", agents=3, min_rows=1)


@pytest.mark.usefixtures("sites")
@pytest.mark.parametrize(("agents", "message"), [(None, "agents is missing"), (10**6, "site-3.csv does not exist")])
def test_each_agent_needs_a_file(load, agents, message):
    with pytest.raises(InputError, match=message):
        load("site-{agent}.csv", agents=agents)
