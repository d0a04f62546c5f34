"""Reading LIBSVM files. Indices are kept as written, until all files have agreed on where they start."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from thinwire.data.samples import Samples
from thinwire.errors import InputError

_LARGEST_INDEX = 2**31 - 2
_FORM = "A line reads LABEL INDEX:VALUE INDEX:VALUE ..."


def looks_like_libsvm(text: bytes) -> bool:
    """Whether some line near the start reads LABEL INDEX:VALUE."""
    start = text[:1_000_000].decode(errors="ignore")  # the cut may fall inside a character
    return bool(re.search(r"^[ \t]*[-+\d.e]+[ \t]+(qid|\d+):[^\s,;:]+(\s|$)", start, re.MULTILINE))


def parse_libsvm(text: str, path: Path) -> Samples:
    """Parse a LIBSVM file into a sparse array. A fault is reported with its line and column."""
    from scipy.sparse import csr_array
    from sklearn.datasets import load_svmlight_file

    text = text.replace("\xa0", " ").replace("−", "-")
    try:
        inputs, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
        if not (np.isfinite(inputs.data).all() and np.isfinite(labels).all()):
            raise ValueError("a value is not finite")
    except (ValueError, OverflowError) as error:
        _require_valid_lines(text, path)  # scikit-learn's fast parser does not say where it stopped
        raise InputError(f"{path}: {error}. {_FORM}") from error
    lines = np.fromiter((number for number, _ in _data_lines(text)), np.int64)
    return Samples(str(path), csr_array(inputs), labels, positions=lines)


def _data_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that holds a row, without its comment."""
    for number, line in enumerate(text.split("\n"), 1):
        if (content := line.partition("#")[0]).strip():
            yield number, content


def _require_valid_lines(text: str, path: Path) -> None:
    for number, line in _data_lines(text):
        previous_index = -1
        for position, match in enumerate(re.finditer(r"\S+", line)):
            where = f"{path}, line {number}, column {match.start() + 1}"
            word = match[0]
            is_query_id = position == 1 and word.partition(":")[0] == "qid"
            if position == 0 and not _is_finite(word):
                raise InputError(f"{where}: the label {word!r} is not a finite number. {_FORM}")
            if position > 0 and not is_query_id:
                previous_index = _checked_index(word, previous_index, where)


def _checked_index(feature: str, previous_index: int, where: str) -> int:
    """Return the index of one INDEX:VALUE, or refuse it."""
    index, _, value = feature.partition(":")
    if not (index.isdecimal() and value):
        raise InputError(
            f"{where}: {feature!r} is not INDEX:VALUE. Correct it, or copy the file again if it is cut off"
        )
    if not _is_finite(value):
        raise InputError(
            f"{where}: the value {value!r} of feature {index} is not a finite number. Correct or remove it"
        )
    if len(index) > 20 or int(index) > _LARGEST_INDEX:
        raise InputError(f"{where}: index {index} is above the limit of {_LARGEST_INDEX:,}. Renumber the features")
    if int(index) <= previous_index:
        raise InputError(f"{where}: index {index} follows {previous_index}. List each index once, in rising order")
    return int(index)


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
