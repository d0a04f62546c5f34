"""The idx files of MNIST and Fashion-MNIST."""

import math
import struct
from pathlib import Path

import numpy as np

from thinwire.data.samples import Samples
from thinwire.data.text import damaged, read_bytes


def read_idx_pair(images: Path, labels: Path) -> Samples:
    pixels, digits = _read_idx(images, 3), _read_idx(labels, 1)
    if len(pixels) != len(digits):
        raise damaged(images, f"it has {len(pixels):,} images for the {len(digits):,} labels of {labels.name}")
    return Samples(str(images), pixels[:, None], digits)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    raw, start = read_bytes(path), 4 + 4 * dimensions
    if len(raw) < start or raw[:4] != bytes([0, 0, 8, dimensions]):
        raise damaged(path, f"it is not an idx file of bytes in {dimensions} dimensions")
    shape = struct.unpack(f">{dimensions}I", raw[4:start])
    if math.prod(shape) != len(raw) - start:
        raise damaged(path, f"its header claims {math.prod(shape):,} bytes, and it holds {len(raw) - start:,}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
