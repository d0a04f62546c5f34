"""The forward and backward pass of the layers that small networks are made of.

A layer's inputs and outputs are flat, in the order [channel, y, x, lane], and each lane has one row of the batch.
"""

from typing import Final, NamedTuple

import numpy as np

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import LANES, aligned_zeros, fill, if_greater, load, multiply_add, store
from thinwire.kernels.products import Matrix, add_product, steps, transposed

WEIGHTS: Final = 0
"""A convolution. A linear layer is one over a single pixel."""
PADDING: Final = 1
MAX_POOL: Final = 2
MEAN_POOL: Final = 3
RELU: Final = 4
SIGMOID: Final = 5
TANH: Final = 6


class Layer(NamedTuple):
    kind: int
    channels: int = 1
    height: int = 1
    width: int = 1
    out_channels: int = 1
    out_height: int = 1
    out_width: int = 1
    window_y: int = 1
    window_x: int = 1
    stride_y: int = 1
    stride_x: int = 1
    weight: int = -1
    """Where it begins in a point."""
    bias: int = -1


@compiled()
def forward(layer: Layer, x: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    outputs = aligned_zeros(layer.out_channels * layer.out_height * layer.out_width * LANES, x)
    if layer.kind == WEIGHTS:
        patches = _patches(layer, inputs)
        result = _by_channel(layer, outputs)
        if layer.bias >= 0:
            for channel in range(layer.out_channels):
                for place in result.columns:
                    store(outputs, result.rows[channel] + place, fill(x, x[layer.bias + channel]))
        add_product(result, _weights(layer, x), patches, False)
    elif layer.kind == PADDING:
        for line in range(layer.channels * layer.height):
            start, length = _padded_line(layer, line) * LANES, layer.width * LANES
            _copy(outputs, start, inputs, line * length, length)
    elif layer.kind in (MAX_POOL, MEAN_POOL):
        _pool(layer, _patches(layer, inputs), _by_channel(layer, outputs))
    else:
        _activate(layer.kind, inputs, outputs)
    return outputs


@compiled()
def backward(layer: Layer, x: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """From the loss's slopes at the outputs, which it may change, to those at the inputs."""
    if layer.kind >= RELU:
        _scale_by_derivative(layer.kind, outputs, slopes)
        return slopes
    before = aligned_zeros(len(inputs), x)
    if layer.kind == WEIGHTS:
        add_product(_patches(layer, before), transposed(_weights(layer, x)), _by_channel(layer, slopes), False)
    elif layer.kind == PADDING:
        for line in range(layer.channels * layer.height):
            start, length = _padded_line(layer, line) * LANES, layer.width * LANES
            _copy(before, line * length, slopes, start, length)
    else:
        _unpool(layer, _patches(layer, inputs), _by_channel(layer, outputs), slopes, before)
    return before


@compiled()
def add_gradient(layer: Layer, inputs: np.ndarray, slopes: np.ndarray, total: np.ndarray) -> None:
    """Of a layer with weights. `total` is laid out like a point, with LANES spare places at its end."""
    patches, after, out = _patches(layer, inputs), _by_channel(layer, slopes), _weights(layer, total)
    count = len(patches.rows)
    if layer.bias >= 0:
        for channel in range(layer.out_channels):
            total[layer.bias + channel] += _sum(slopes, after.rows[channel], len(after.columns) * LANES)
    if layer.out_height * layer.out_width > 1:  # sum over the places first, and over the lanes just once
        sums = aligned_zeros(count * layer.out_channels * LANES, total)
        by_lane = Matrix(sums, steps(count, LANES), steps(layer.out_channels, count * LANES))
        add_product(by_lane, patches, transposed(after), True)
        for j in range(count * layer.out_channels):
            total[layer.weight + j] += _sum(sums, j * LANES, LANES)
    else:  # let the lanes run along the weights. Those past a row's end add zero to what follows it
        width = -(-count // LANES) * LANES
        by_row = Matrix(aligned_zeros(LANES * width, total), steps(LANES, width), steps(width // LANES, LANES))
        for j in range(count):
            for row in range(LANES):
                by_row.values[np.uint64(row * width + j)] = inputs[np.uint64(patches.rows[j] + row)]
        each_slope = Matrix(slopes, after.rows, steps(LANES, 1))
        add_product(Matrix(total, out.rows, by_row.columns), each_slope, by_row, False)


@compiled()
def _patches(layer: Layer, values: np.ndarray) -> Matrix:
    """A row for each channel and entry of the window, and a column for each place of the window."""
    line = layer.width * LANES
    window = _grid(steps(layer.window_y, line), steps(layer.window_x, LANES))
    places = _grid(steps(layer.out_height, layer.stride_y * line), steps(layer.out_width, layer.stride_x * LANES))
    return Matrix(values, _grid(steps(layer.channels, layer.height * line), window), places)


@compiled()
def _grid(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    offsets = np.empty(len(outer) * len(inner), np.int64)
    for i in range(len(outer)):
        for j in range(len(inner)):
            offsets[i * len(inner) + j] = outer[i] + inner[j]
    return offsets


@compiled()
def _by_channel(layer: Layer, values: np.ndarray) -> Matrix:
    length = len(values) // layer.out_channels
    return Matrix(values, steps(layer.out_channels, length), steps(length // LANES, LANES))


@compiled()
def _weights(layer: Layer, point: np.ndarray) -> Matrix:
    count = layer.channels * layer.window_y * layer.window_x
    return Matrix(point, np.arange(layer.weight, layer.weight + layer.out_channels * count, count), steps(count, 1))


@compiled()
def _padded_line(layer: Layer, line: int) -> int:
    channel, y = divmod(line, layer.height)
    above, left = (layer.out_height - layer.height) // 2, (layer.out_width - layer.width) // 2
    return (channel * layer.out_height + above + y) * layer.out_width + left


@compiled(allocates=False)
def _copy(target: np.ndarray, to: int, source: np.ndarray, start: int, length: int) -> None:
    for j in range(0, length, LANES):
        store(target, to + j, load(source, start + j))


@compiled(allocates=False, fastmath={"reassoc"})
def _sum(values: np.ndarray, start: int, length: int) -> float:
    total = values.dtype.type(0)
    for j in range(length):
        total += values[np.uint64(start + j)]
    return total


@compiled(allocates=False)
def _pool(layer: Layer, patches: Matrix, result: Matrix) -> None:
    size, is_max = layer.window_y * layer.window_x, layer.kind == MAX_POOL
    for channel in range(layer.channels):
        for j in range(len(patches.columns)):
            pooled = fill(patches.values, -np.inf if is_max else 0.0)
            for entry in patches.rows[channel * size : (channel + 1) * size]:
                value = load(patches.values, entry + patches.columns[j])
                pooled = if_greater(value, pooled, value, pooled) if is_max else multiply_add(1 / size, value, pooled)
            store(result.values, result.rows[channel] + result.columns[j], pooled)


@compiled(allocates=False)
def _unpool(layer: Layer, patches: Matrix, result: Matrix, slopes: np.ndarray, before: np.ndarray) -> None:
    size, is_max = layer.window_y * layer.window_x, layer.kind == MAX_POOL
    for channel in range(layer.channels):
        for j in range(len(patches.columns)):
            place = result.rows[channel] + result.columns[j]
            pooled, slope = load(result.values, place), load(slopes, place)
            for entry in patches.rows[channel * size : (channel + 1) * size]:
                start = entry + patches.columns[j]
                if is_max:  # the first of the largest entries takes all, as in PyTorch
                    value = load(patches.values, start)
                    store(before, start, multiply_add(if_greater(pooled, value, 0, 1), slope, load(before, start)))
                    slope = if_greater(pooled, value, slope, 0)
                else:
                    store(before, start, multiply_add(1 / size, slope, load(before, start)))


@compiled(allocates=False)
def _activate(kind: int, inputs: np.ndarray, outputs: np.ndarray) -> None:
    one = inputs.dtype.type(1)
    if kind == RELU:
        for j in range(0, len(inputs), LANES):
            store(outputs, j, if_greater(load(inputs, j), 0, load(inputs, j), 0))
    else:
        for j in range(len(inputs)):
            outputs[j] = one / (one + np.exp(-inputs[j])) if kind == SIGMOID else np.tanh(inputs[j])


@compiled(allocates=False)
def _scale_by_derivative(kind: int, outputs: np.ndarray, slopes: np.ndarray) -> None:
    one = outputs.dtype.type(1)
    if kind == RELU:
        for j in range(0, len(outputs), LANES):
            store(slopes, j, if_greater(load(outputs, j), 0, load(slopes, j), 0))
    else:
        for j in range(len(outputs)):
            slopes[j] *= (one - outputs[j]) * (outputs[j] if kind == SIGMOID else one + outputs[j])
