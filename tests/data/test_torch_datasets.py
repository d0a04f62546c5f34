import pytest

from thinwire.errors import InputError

CODE = """
import torch

class Lazy(torch.utils.data.Dataset):
    def __init__(self, labels, rows=4, classes=None):
        self.labels, self.rows, self.classes, self.reads = labels, rows, classes, 0
    def __len__(self):
        return self.rows
    def __getitem__(self, row):
        self.reads += 1
        return torch.full((2, 3), float(row)), self.labels[row % len(self.labels)]

scanned = lambda agent: Lazy([0, 2 * agent])
huge = lambda agent: Lazy([0], 10**12, ["dog", "cat"])
unnamed = lambda agent: Lazy([0], 10**12)
pair = lambda agent: (torch.zeros(3, 5), torch.tensor([0, 1, 3]))
for_all = lambda: Lazy([0], 7)
signs = lambda agent: Lazy([-1, 1])
differing = lambda agent: Lazy([0], classes=["a", "b", "c"][agent:])
empty = lambda agent: Lazy([0], 0)
nothing = lambda agent: None
broken = lambda agent: 1 / agent
"""


@pytest.fixture(autouse=True)
def code(write):
    write("mine.py", CODE)


def test_processes_agree_on_scanned_classes(load_apart):
    parts, _ = load_apart(2, source="mine.py:scanned", agents=3, test="mine.py:scanned")
    assert [(len(part.train), len(part.test), part.shared_test) for part in parts] == [(2, 2, False), (1, 1, False)]
    assert {(part.schema.input_shape, part.schema.classes) for part in parts} == {((2, 3), tuple("01234"))}
    assert parts[1].train[0][1][1] == 4


@pytest.mark.parametrize(
    ("function", "keys", "classes"),
    [
        ("huge", {}, ("dog", "cat")),
        ("unnamed", {"classes": 3}, ("0", "1", "2")),
        ("unnamed", {"classes": ["b", "a"]}, ("b", "a")),
        ("unnamed", {"task": "regression"}, None),
    ],
)
def test_a_dataset_too_large_for_memory_is_not_read(load, function, keys, classes):
    data = load(f"mine.py:{function}", **keys)
    assert (data.schema.classes, data.train[0].reads) == (classes, 1)


def test_a_pair_of_tensors_and_one_test_set_for_all(load):
    data = load("mine.py:pair", agents=2, test="mine.py:for_all")
    assert (len(data.schema.classes), [len(test) for test in data.test], data.shared_test) == (4, [7], True)


def test_a_held_out_share(load):
    data = load("mine.py:scanned", test_share=0.25)
    train, test = ([int(inputs[0, 0]) for inputs, _ in part[0]] for part in (data.train, data.test))
    assert (len(test), sorted(train + test)) == (1, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("signs", "has the target -1. Number the classes from 0"),
        ("differing", "agent 1 has the classes"),
        ("empty", r"empty\(0\) has no rows"),
        ("nothing", "returned a NoneType"),
        ("broken", r"broken\(0\) failed: ZeroDivisionError"),
    ],
)
def test_bad_functions(load, function, message):
    with pytest.raises(InputError, match=message):
        load(f"mine.py:{function}", agents=2)
