import json
from dataclasses import asdict

import numpy as np
import pytest

from thinwire.data.cache import read_cached_images
from thinwire.data.leaf import read_leaf_files
from thinwire.errors import InputError


@pytest.fixture
def images(tmp_path, write):
    def images(shade):
        users = {name: {"x": [[shade] * 784, [0] * 784], "y": [3, 61]} for name in ("f01", "é")}
        write("femnist/train/a.json", json.dumps({"users": list(users), "num_samples": [2, 2], "user_data": users}))
        return tmp_path / "femnist/train"

    return images


def never(path):
    pytest.fail("it was decoded again")


def test_a_second_read_decodes_nothing_and_gives_the_same(images):
    folder = images(0.2)
    first, second = read_cached_images(folder, read_leaf_files), read_cached_images(folder, never)
    np.testing.assert_equal(asdict(second), asdict(first))
    assert (second.inputs.dtype, second.users.dtype, second.pixel_scale) == (np.uint8, object, (1 / 255, 0.0))


def test_a_changed_file_is_decoded_again(images):
    assert [read_cached_images(images(shade), read_leaf_files).inputs.max() for shade in (0.2, 0.4, 0.2)] == [
        51,
        102,
        51,
    ]


@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[:500], lambda data: data.replace(b"333", b"334")]
)
def test_a_damaged_entry_is_replaced(images, tmp_path, spoil):
    read_cached_images(folder := images(0.2), read_leaf_files)
    (entry,) = (tmp_path / "cache/decoded").iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [read_cached_images(folder, read).inputs.max() for read in (read_leaf_files, never)] == [51, 51]


def test_a_cache_that_cannot_be_written_is_no_error(images, write):
    write("cache", "a file in the folder's place")
    assert read_cached_images(images(0.2), read_leaf_files).inputs.max() == 51


def test_only_the_named_set_is_cached(images, load, tmp_path, monkeypatch):
    load(str(images(0.2)))
    assert not (tmp_path / "cache").exists()
    (tmp_path / "shared").mkdir()
    (tmp_path / "femnist").rename(tmp_path / "shared/femnist")
    monkeypatch.setenv("THINWIRE_DATA", str(tmp_path / "shared"))
    assert load("femnist").train.inputs.max() == 51
    assert len(list((tmp_path / "cache/decoded").iterdir())) == 1


def test_an_entry_too_large_for_memory_is_refused(images, monkeypatch):
    read_cached_images(folder := images(0.2), read_leaf_files)
    monkeypatch.setattr("thinwire.memory.memory_limit", lambda: 1000)
    with pytest.raises(InputError, match="of memory"):
        read_cached_images(folder, never)
