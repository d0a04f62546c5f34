"""The data sets that have names: where each comes from, and how it is read."""

import math
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from thinwire.data.cache import fetch, find, read_cached_images
from thinwire.data.leaf import generate_synthetic, read_femnist_parquet, read_leaf, read_leaf_files
from thinwire.data.libsvm import parse_libsvm
from thinwire.data.partitions import hold_out, partition_users
from thinwire.data.samples import Samples, Split, factorize
from thinwire.data.text import damaged, read_bytes, read_text

LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
FEMNIST_URL = "https://huggingface.co/datasets/flwrlabs/femnist/resolve/main/data/"
FEMNIST_FILE = "train-00000-of-00001.parquet"
FEMNIST_ROWS = 814_277


@dataclass(frozen=True)
class ImageSet:
    """A set of images in the four idx files of MNIST."""

    url: str
    hashes: tuple[str, ...]  # of IDX_FILES
    mean: float  # of the pixels, scaled to [0, 1]
    deviation: float


IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
IMAGE_SETS = {
    "mnist": ImageSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        mean=0.1307,
        deviation=0.3081,
    ),
    "fashion-mnist": ImageSet(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "md5:25c81989df183df01b3e8a0aad5dffbe",
            "md5:bef4ecab320f06d8554ea6380940ec79",
            "md5:bb300cfdad3c16e7a12a480ee83cd310",
        ),
        mean=0.2860,
        deviation=0.3530,
    ),
}


@dataclass(frozen=True)
class LibsvmSet:
    """A set of the LIBSVM collection."""

    subject: str
    width: int  # nominal: the last features may never occur
    rows: int
    test_rows: int = 0  # of NAME.t

    @property
    def description(self) -> str:
        return f"LIBSVM: {self.subject}, {self.rows:,} rows, {self.width} features"


# The training rows of a1a to a8a, and of w1a to w7a. Each tests on the rest of the rows of a9a or w8a.
_ADULT = (1_605, 2_265, 3_185, 4_781, 6_414, 11_220, 16_100, 22_696)
_WEB = (2_477, 3_470, 4_912, 7_366, 9_888, 17_188, 24_692)
LIBSVM_SETS = {
    **{f"a{n}a": LibsvmSet("Adult census income", 123, rows, 32_561 - rows) for n, rows in enumerate(_ADULT, 1)},
    "a9a": LibsvmSet("Adult census income", 123, 32_561, 16_281),
    **{f"w{n}a": LibsvmSet("web pages", 300, rows, 49_749 - rows) for n, rows in enumerate(_WEB, 1)},
    "w8a": LibsvmSet("web pages", 300, 49_749, 14_951),
    "phishing": LibsvmSet("phishing web sites", 68, 11_055),
    "mushrooms": LibsvmSet("edible mushrooms", 112, 8_124),
    "splice": LibsvmSet("DNA splice junctions", 60, 1_000, 2_175),
    "german.numer": LibsvmSet("German credit", 24, 1_000),
    "german.numer_scale": LibsvmSet("German credit, scaled", 24, 1_000),
    "heart_scale": LibsvmSet("heart disease, scaled", 13, 270),
    "australian_scale": LibsvmSet("Australian credit, scaled", 14, 690),
}
_TEST_FILES = {f"{name}.t" for name, known in LIBSVM_SETS.items() if known.test_rows}

NAMED_SETS = {
    "digits": "1,797 digits of 8 x 8 pixels, 10 classes; offline",
    "breast-cancer": "569 tumours, 30 features, 2 classes; offline",
    "leaf-synthetic": "LEAF's synthetic tasks: 25 users, 1,000 features, 5 classes; offline",
    "mnist": "70,000 digits of 28 x 28 pixels, 10 classes",
    "fashion-mnist": "70,000 clothes of 28 x 28 pixels, 10 classes",
    "femnist": "about 800,000 characters of 28 x 28 pixels by writer, 62 classes",
    **{name: known.description for name, known in LIBSVM_SETS.items()},
}
"""The description of each named set."""


def is_named(name: str) -> bool:
    """Whether the name is that of a set, or of a LIBSVM set's test file."""
    return name in NAMED_SETS or name in _TEST_FILES


def load_named(name: str, wants_test: bool) -> Split:
    """Load a named set. `digits` and `femnist` have no official test set, and set rows aside if `wants_test`."""
    if name in IMAGE_SETS:
        return _load_images(name)
    if name == "femnist":
        return _load_femnist(wants_test)
    if name == "leaf-synthetic":
        return generate_synthetic()
    if name == "digits":
        return _load_digits(wants_test)
    if name == "breast-cancer":
        from sklearn.datasets import load_breast_cancer

        inputs, labels = load_breast_cancer(return_X_y=True)
        return Samples(name, inputs, labels), None
    return _load_libsvm(name), None


def _load_digits(wants_test: bool) -> Split:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    samples = Samples("digits", pixels / 16, labels)
    if not wants_test:
        return samples, None
    rows_by_class = np.argsort(labels, kind="stable")
    is_held = np.zeros(len(labels), bool)
    is_held[rows_by_class[::5]] = True  # every fifth row of each class
    return samples.take(~is_held), samples.take(is_held)


def _load_images(name: str) -> Split:
    known = IMAGE_SETS[name]
    hashes: dict[str, str | None] = dict(zip(IDX_FILES, known.hashes, strict=True))
    train_images, train_labels, test_images, test_labels = fetch(name, known.url, hashes)
    pixel_scale = (1 / (255 * known.deviation), -known.mean / known.deviation)

    def read(images_path: Path, labels_path: Path) -> Samples:
        pixels = _read_idx(images_path, dimensions=3)
        labels = _read_idx(labels_path, dimensions=1)
        if len(pixels) != len(labels):
            fault = f"it has {len(pixels):,} images for the {len(labels):,} labels of {labels_path.name}"
            raise damaged(images_path, fault)
        return Samples(str(images_path), pixels[:, None], labels, pixel_scale=pixel_scale)

    return read(train_images, train_labels), read(test_images, test_labels)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Read an idx file of bytes: four bytes that say so, the length of each dimension in four more, and the values."""
    content = read_bytes(path)
    header_size = 4 + 4 * dimensions
    if len(content) < header_size or content[:4] != bytes([0, 0, 8, dimensions]):
        raise damaged(path, f"it is not an idx file of bytes in {dimensions} dimensions")
    shape = struct.unpack(f">{dimensions}I", content[4:header_size])
    size = len(content) - header_size
    if math.prod(shape) != size:
        raise damaged(path, f"its header claims {math.prod(shape):,} bytes, and it holds {size:,}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _load_libsvm(name: str) -> Samples:
    known = LIBSVM_SETS[name.removesuffix(".t")]
    rows = known.test_rows if name in _TEST_FILES else known.rows

    def read_and_check(path: Path) -> Samples:
        # The collection publishes no hashes, so the shape has to do.
        samples = parse_libsvm(read_text(path), path)
        width = samples.inputs.shape[1] - 1
        if len(samples) != rows or width > known.width:
            raise damaged(path, f"{name} is {rows:,} rows by {known.width}, but this is {len(samples):,} by {width}")
        return samples

    (path,) = fetch("libsvm", LIBSVM_URL, {name: None}, check=read_and_check)
    return read_and_check(path)


def _load_femnist(wants_test: bool) -> Split:
    if leaf_folder := find("femnist/train"):
        return read_leaf(leaf_folder.parent, partial(read_cached_images, read=read_leaf_files))
    (path,) = fetch("femnist", FEMNIST_URL, {FEMNIST_FILE: None}, check=_check_femnist)
    samples = read_cached_images(path, read_femnist_parquet)
    if not wants_test:
        return samples, None

    # The download has no test set. Like LEAF, keep a tenth of each writer's images for one.
    assert samples.users is not None
    writers, _ = factorize(samples.users)
    train = []
    test = []
    for writer, rows in enumerate(partition_users(samples.users, writers, len(writers)) or []):
        training_rows, held_rows = hold_out(rows, share=0.1, seed=0, agent=writer)
        train.append(training_rows)
        test.append(held_rows)
    return samples.take(np.concatenate(train)), samples.take(np.concatenate(test))


def _check_femnist(path: Path) -> None:
    from pyarrow.parquet import read_metadata

    if (rows := read_metadata(path).num_rows) != FEMNIST_ROWS:
        raise damaged(path, f"it has {rows:,} rows, not {FEMNIST_ROWS:,}")
