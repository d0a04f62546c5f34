"""LIBSVM files. Indices are kept as written, until all files have agreed on where they start."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from thinwire.data.samples import Samples
from thinwire.errors import InputError

LARGEST_INDEX = 2**31 - 2
_FORM = "A line reads LABEL INDEX:VALUE INDEX:VALUE ..."


def looks_like_libsvm(text: bytes) -> bool:
    start = text[:1_000_000].decode(errors="ignore")  # the cut may fall inside a character
    return bool(re.search(r"^[ \t]*[-+\d.e]+[ \t]+(qid|\d+):[^\s,;:]+(\s|$)", start, re.MULTILINE))


def parse_libsvm(text: str, path: Path) -> Samples:
    from scipy.sparse import csr_array
    from sklearn.datasets import load_svmlight_file

    text = text.replace("\xa0", " ").replace("−", "-")
    try:
        inputs, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
        if not (np.isfinite(inputs.data).all() and np.isfinite(labels).all()):
            raise ValueError("a value is not finite")
    except (ValueError, OverflowError) as error:
        # The fast parser does not say where it stopped.
        raise InputError(next(_faults(text, path), f"{path}: {error}. {_FORM}")) from error
    lines = np.fromiter((number for number, _ in _data_lines(text)), np.int64)
    return Samples(str(path), csr_array(inputs), labels, lines=lines)


def _data_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if (content := line.partition("#")[0]).strip():
            yield number, content


def _faults(text: str, path: Path) -> Iterator[str]:
    for number, line in _data_lines(text):
        previous = -1
        for position, token in enumerate(re.finditer(r"\S+", line)):
            where = f"{path}, line {number}, column {token.start() + 1}"
            index, _, value = token[0].partition(":")
            if position == 0:
                if not _is_finite(token[0]):
                    yield f"{where}: the label {token[0]!r} is not a finite number. {_FORM}"
            elif position == 1 and index == "qid":
                continue
            elif not (index.isdecimal() and value):
                yield f"{where}: {token[0]!r} is not INDEX:VALUE. Correct it, or copy the file again if it is cut off"
            elif not _is_finite(value):
                yield f"{where}: the value {value!r} of feature {index} is not a finite number. Correct or remove it"
            elif len(index) > 20 or int(index) > LARGEST_INDEX:
                yield f"{where}: index {index} is above the limit of {LARGEST_INDEX:,}. Renumber the features"
            elif int(index) <= previous:
                yield f"{where}: index {index} follows {previous}. List each index once, in rising order"
            else:
                previous = int(index)


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
