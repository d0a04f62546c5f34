import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire.data.partitions import partition_rows
from thinwire.errors import InputError


def split(partition, targets, agents, seed=0):
    shards = partition_rows(partition, np.array(targets), agents, np.random.default_rng(seed))
    return [shard.tolist() for shard in shards]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.sampled_from(["iid", "contiguous", "by-class", *(f"dirichlet:{a}" for a in (0.01, 0.1, 1, 100, 10_000))]),
    st.lists(st.integers(0, 3), min_size=1, max_size=80),
    st.data(),
)
def test_each_row_has_one_agent_and_each_agent_a_row(partition, targets, data):
    targets = [*targets, 9]  # a rare class
    agents = data.draw(st.integers(1, len(targets)))
    shards = split(partition, targets, agents, data.draw(st.integers(0, 99)))
    assert len(shards) == agents
    assert all(shards)
    assert sorted(row for shard in shards for row in shard) == list(range(len(targets)))


def test_contiguous_and_by_class():
    assert split("contiguous", [0] * 5, 2) == [[0, 1, 2], [3, 4]]
    assert split("by-class", [1, 0, 1, 1, 1], 2) == [[1], [0, 2, 3, 4]]
    assert split("by-class", [1, 0, 1, 2, 0], 2) == [[1, 4, 0], [2, 3]]


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.01, 0.9, 1.0), (10_000, 0.1, 0.11)])
def test_alpha_sets_how_much_of_a_class_one_agent_holds(alpha, low, high):
    targets = np.arange(20_000) % 20
    counts = np.array([np.bincount(targets[s], minlength=20) for s in split(f"dirichlet:{alpha}", targets, 10)])
    assert low <= counts.max(axis=0).mean() / 1000 <= high


def test_ten_thousand_agents():
    sizes = [len(shard) for shard in split("dirichlet:0.01", np.arange(30_000) % 10, 10_000)]
    assert (len(sizes), min(sizes), sum(sizes)) == (10_000, 1, 30_000)


def test_the_seed_drives_the_partition_unless_data_seed_pins_it(load):
    def order(run_seed, **keys):
        return load("breast-cancer", run_seed, agents=4, partition="iid", test_share=0.2, **keys).train.inputs.tobytes()

    assert order(1) == order(1) != order(2)
    assert order(5, seed=1) == order(1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agents": 10**6}, "1,000,000 is more agents than the 569 training rows"),
        ({"agents": None}, "data.agents is missing"),
        ({"partition": "by-user"}, "has no users"),
        ({"test_share": 0.0001}, "holds out no row"),
    ],
)
def test_impossible_partitions(load, keys, message):
    with pytest.raises(InputError, match=message):
        load("breast-cancer", **keys)


def test_held_out_rows_are_apart_and_do_not_affect_scaling(load, write):
    source = write("a.csv", "x,fixed,label\n" + "".join(f"{n},0.1,{n % 2}\n" for n in range(40)))
    raw = load(source, agents=2, test_share=0.25)
    assert (raw.train.sizes.tolist(), raw.test.sizes.tolist(), raw.shared_test) == ([15, 15], [5, 5], False)
    train, test = raw.train.inputs[:, 0], raw.test.inputs[:, 0]
    assert sorted([*train[:15], *test[:5]]) == list(range(20))
    scaled = load(source, agents=2, test_share=0.25, standardize=True)
    np.testing.assert_allclose(scaled.test.inputs[:, 0], (test - train.mean()) / train.std())
    np.testing.assert_allclose(scaled.train.inputs[:, 1], 0, atol=1e-15)
