"""The data sets that have names."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from thinwire.data.decoded import decoded
from thinwire.data.download import fetch, find
from thinwire.data.femnist import read_image_parquet, read_leaf, read_leaf_files
from thinwire.data.idx import read_idx_pair
from thinwire.data.libsvm import parse_libsvm
from thinwire.data.partitions import hold_out, partition_users
from thinwire.data.samples import Samples, Split, factorize
from thinwire.data.synthetic import leaf_synthetic
from thinwire.data.text import damaged, read_text

LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
FEMNIST_URL = "https://huggingface.co/datasets/flwrlabs/femnist/resolve/main/data/"
FEMNIST_FILE = "train-00000-of-00001.parquet"
FEMNIST_ROWS = 814_277


@dataclass(frozen=True)
class ImageSet:
    url: str
    hashes: tuple[str, ...]  # of IDX_FILES
    mean: float
    deviation: float


IDX_FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
IMAGE_SETS = {
    "mnist": ImageSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        0.1307,
        0.3081,
    ),
    "fashion-mnist": ImageSet(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "md5:25c81989df183df01b3e8a0aad5dffbe",
            "md5:bef4ecab320f06d8554ea6380940ec79",
            "md5:bb300cfdad3c16e7a12a480ee83cd310",
        ),
        0.2860,
        0.3530,
    ),
}


@dataclass(frozen=True)
class LibsvmSet:
    subject: str
    width: int  # nominal: the last features may never occur
    rows: int
    test_rows: int = 0  # of NAME.t


# Each cut of these two sets trains on some of the rows and tests on the rest.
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
    **{name: f"LIBSVM: {s.subject}, {s.rows:,} rows, {s.width} features" for name, s in LIBSVM_SETS.items()},
}


def is_named(name: str) -> bool:
    return name in NAMED_SETS or name in _TEST_FILES


def load_named(name: str, own_test: bool) -> Split:
    """A named set. One that has no official test set sets rows aside only if `own_test`."""
    if name in IMAGE_SETS:
        return _images(name)
    if name == "femnist":
        return _femnist(own_test)
    if name == "leaf-synthetic":
        return leaf_synthetic()
    if name == "digits":
        return _digits(own_test)
    if name == "breast-cancer":
        from sklearn.datasets import load_breast_cancer

        return Samples(name, *load_breast_cancer(return_X_y=True)), None
    return _libsvm(name), None


def _digits(own_test: bool) -> Split:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    samples = Samples("digits", pixels / 16, labels)
    if not own_test:
        return samples, None
    held = np.zeros(len(labels), bool)
    held[np.argsort(labels, kind="stable")[::5]] = True  # every fifth row of each class
    return samples.take(~held), samples.take(held)


def _images(name: str) -> Split:
    known = IMAGE_SETS[name]
    paths = fetch(name, known.url, dict(zip(IDX_FILES, known.hashes, strict=True)))
    scale = (1 / (255 * known.deviation), -known.mean / known.deviation)
    train, test = (replace(read_idx_pair(*pair), pixel_scale=scale) for pair in (paths[:2], paths[2:]))
    return train, test


def _libsvm(name: str) -> Samples:
    known = LIBSVM_SETS[name.removesuffix(".t")]
    rows = known.test_rows if name in _TEST_FILES else known.rows

    def read(path: Path) -> Samples:
        # The collection publishes no hashes, so the shape has to do.
        samples = parse_libsvm(read_text(path), path)
        width = samples.inputs.shape[1] - 1
        if len(samples) != rows or width > known.width:
            raise damaged(path, f"{name} is {rows:,} rows by {known.width}, but this is {len(samples):,} by {width}")
        return samples

    return read(*fetch("libsvm", LIBSVM_URL, {name: None}, read))


def _femnist(own_test: bool) -> Split:
    if train := find("femnist/train"):
        return read_leaf(train.parent, partial(decoded, read=read_leaf_files))
    samples = decoded(fetch("femnist", FEMNIST_URL, {FEMNIST_FILE: None}, _check_femnist)[0], read_image_parquet)
    if not own_test:
        return samples, None
    # The download has no test set. Like LEAF, keep a tenth of each writer's images for one.
    assert samples.users is not None
    writers = factorize(samples.users)[0]
    by_writer = partition_users(samples.users, writers, len(writers)) or []
    kept, held = zip(*(hold_out(rows, 0.1, 0, writer) for writer, rows in enumerate(by_writer)), strict=True)
    return samples.take(np.concatenate(kept)), samples.take(np.concatenate(held))


def _check_femnist(path: Path) -> None:
    from pyarrow.parquet import read_metadata

    if (rows := read_metadata(path).num_rows) != FEMNIST_ROWS:
        raise damaged(path, f"it has {rows:,} rows, not {FEMNIST_ROWS:,}")
