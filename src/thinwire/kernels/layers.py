"""The forward and backward pass of the layers that small networks are made of.

A layer's inputs and outputs are flat arrays in the order [channel, y, x, lane], and each lane has one row of the batch.
`point` holds all of the model's parameters end to end. *Slopes* are the derivatives of the loss with respect to a
layer's outputs or inputs, and are laid out like them.

A convolution is a matrix product, `outputs = weights @ patches`, and so are both of its derivatives. None of these
matrices is copied together: each is a `Matrix` of offsets into a flat array.
"""

from typing import Final, NamedTuple

import numpy as np

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import LANES, aligned_zeros, fill, if_greater, load, multiply_add, store
from thinwire.kernels.products import Matrix, add_product, offsets, transposed

# The kinds of layer. The activations come last, as `backward` tells them by that.
WEIGHTS: Final = 0
"""A convolution. A linear layer is one over a single pixel."""
PADDING: Final = 1
MAX_POOL: Final = 2
MEAN_POOL: Final = 3
RELU: Final = 4
SIGMOID: Final = 5
TANH: Final = 6


class Layer(NamedTuple):
    """A layer's kind, the shapes of its input and its output, and the window that it slides over the input."""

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
    """Where its weights begin in a point, or -1 if it has none."""
    bias: int = -1
    """The same for its bias."""


@compiled()
def forward(layer: Layer, point: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the layer's outputs."""
    outputs = aligned_zeros(layer.out_channels * layer.out_height * layer.out_width * LANES, point)
    if layer.kind == WEIGHTS:
        patches = _patches(layer, inputs)
        result = _by_channel(layer, outputs)
        if layer.bias >= 0:
            for channel in range(layer.out_channels):
                for pixel in result.columns:
                    store(outputs, result.rows[channel] + pixel, fill(point, point[layer.bias + channel]))
        add_product(result, _weights(layer, point), patches, False)
    elif layer.kind == PADDING:
        for line in range(layer.channels * layer.height):
            padded_start = _padded_line(layer, line) * LANES
            length = layer.width * LANES
            _copy(outputs, padded_start, inputs, line * length, length)
    elif layer.kind in (MAX_POOL, MEAN_POOL):
        _pool(layer, _patches(layer, inputs), _by_channel(layer, outputs))
    else:
        _activate(layer.kind, inputs, outputs)
    return outputs


@compiled()
def backward(
    layer: Layer, point: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """Return the slopes at the layer's inputs, from the `slopes` at its outputs, which it may overwrite."""
    if layer.kind >= RELU:
        _scale_by_derivative(layer.kind, outputs, slopes)
        return slopes
    input_slopes = aligned_zeros(len(inputs), point)
    if layer.kind == WEIGHTS:
        patch_slopes = _patches(layer, input_slopes)
        add_product(patch_slopes, transposed(_weights(layer, point)), _by_channel(layer, slopes), False)
    elif layer.kind == PADDING:
        for line in range(layer.channels * layer.height):
            padded_start = _padded_line(layer, line) * LANES
            length = layer.width * LANES
            _copy(input_slopes, line * length, slopes, padded_start, length)
    else:
        _unpool(layer, _patches(layer, inputs), _by_channel(layer, outputs), slopes, input_slopes)
    return input_slopes


@compiled()
def add_gradient(layer: Layer, inputs: np.ndarray, slopes: np.ndarray, total: np.ndarray) -> None:
    """Add the gradient of a layer's weights and bias, summed over the lanes, to `total`.

    For the weights that is `slopes @ patchesᵀ`. `total` is laid out like a point, with LANES spare places at its end.
    """
    patches = _patches(layer, inputs)
    output_slopes = _by_channel(layer, slopes)
    gradient = _weights(layer, total)
    fan_in = len(patches.rows)  # the weights of one output channel
    if layer.bias >= 0:
        for channel in range(layer.out_channels):
            total[layer.bias + channel] += _sum(slopes, output_slopes.rows[channel], len(output_slopes.columns) * LANES)

    if layer.out_height * layer.out_width > 1:
        # Sum over the pixels first, lane by lane, so that the slow sum across the lanes is taken just once a weight.
        sums = aligned_zeros(fan_in * layer.out_channels * LANES, total)
        by_lane = Matrix(sums, offsets(fan_in, LANES), offsets(layer.out_channels, fan_in * LANES))
        add_product(by_lane, patches, transposed(output_slopes), True)
        for j in range(fan_in * layer.out_channels):
            total[layer.weight + j] += _sum(sums, j * LANES, LANES)
    else:
        # With one pixel there is only the sum over the batch. So transpose the inputs, and let the lanes run along
        # the weights instead. Lanes past the end of a channel's weights add zero to what follows them in `total`.
        width = -(-fan_in // LANES) * LANES  # rounded up to whole lanes
        by_row = Matrix(aligned_zeros(LANES * width, total), offsets(LANES, width), offsets(width // LANES, LANES))
        for j in range(fan_in):
            for row in range(LANES):
                by_row.values[np.uint64(row * width + j)] = inputs[np.uint64(patches.rows[j] + row)]
        slopes_by_row = Matrix(slopes, output_slopes.rows, offsets(LANES, 1))
        add_product(Matrix(total, gradient.rows, by_row.columns), slopes_by_row, by_row, False)


@compiled()
def _patches(layer: Layer, values: np.ndarray) -> Matrix:
    """View inputs as a matrix, with a row for each channel and entry of the window, and a column per output pixel."""
    line = layer.width * LANES
    window = _grid(offsets(layer.window_y, line), offsets(layer.window_x, LANES))
    corners = _grid(offsets(layer.out_height, layer.stride_y * line), offsets(layer.out_width, layer.stride_x * LANES))
    channels = offsets(layer.channels, layer.height * line)
    return Matrix(values, _grid(channels, window), corners)


@compiled()
def _grid(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return every sum of an outer and an inner offset, with the inner one running fastest."""
    sums = np.empty(len(outer) * len(inner), np.int64)
    for i in range(len(outer)):
        for j in range(len(inner)):
            sums[i * len(inner) + j] = outer[i] + inner[j]
    return sums


@compiled()
def _by_channel(layer: Layer, values: np.ndarray) -> Matrix:
    """View outputs as a matrix, with a row for each channel and a column for each pixel."""
    length = len(values) // layer.out_channels
    return Matrix(values, offsets(layer.out_channels, length), offsets(length // LANES, LANES))


@compiled()
def _weights(layer: Layer, point: np.ndarray) -> Matrix:
    """View the layer's weights as a matrix of numbers, with a row for each output channel."""
    fan_in = layer.channels * layer.window_y * layer.window_x
    rows = np.arange(layer.weight, layer.weight + layer.out_channels * fan_in, fan_in)
    return Matrix(point, rows, offsets(fan_in, 1))


@compiled()
def _padded_line(layer: Layer, line: int) -> int:
    """Return the pixel of the padded output at which a line of the input begins. Lines are counted across channels."""
    channel, y = divmod(line, layer.height)
    above = (layer.out_height - layer.height) // 2
    left = (layer.out_width - layer.width) // 2
    return (channel * layer.out_height + above + y) * layer.out_width + left


@compiled(allocates=False)
def _copy(target: np.ndarray, target_start: int, source: np.ndarray, source_start: int, length: int) -> None:
    for j in range(0, length, LANES):
        store(target, target_start + j, load(source, source_start + j))


@compiled(allocates=False, fastmath={"reassoc"})
def _sum(values: np.ndarray, start: int, length: int) -> float:
    total = values.dtype.type(0)
    for j in range(length):
        total += values[np.uint64(start + j)]
    return total


@compiled(allocates=False)
def _pool(layer: Layer, patches: Matrix, result: Matrix) -> None:
    """Write the maximum or the mean of each window to `result`."""
    size = layer.window_y * layer.window_x
    is_max = layer.kind == MAX_POOL
    for channel in range(layer.channels):
        for pixel in range(len(patches.columns)):
            pooled = fill(patches.values, -np.inf if is_max else 0.0)
            for entry in patches.rows[channel * size : (channel + 1) * size]:
                value = load(patches.values, entry + patches.columns[pixel])
                pooled = if_greater(value, pooled, value, pooled) if is_max else multiply_add(1 / size, value, pooled)
            store(result.values, result.rows[channel] + result.columns[pixel], pooled)


@compiled(allocates=False)
def _unpool(layer: Layer, patches: Matrix, result: Matrix, slopes: np.ndarray, input_slopes: np.ndarray) -> None:
    """Pass each output's slope back to its window: all of it to the maximum, or for a mean an equal share to each."""
    size = layer.window_y * layer.window_x
    is_max = layer.kind == MAX_POOL
    for channel in range(layer.channels):
        for pixel in range(len(patches.columns)):
            output = result.rows[channel] + result.columns[pixel]
            pooled = load(result.values, output)
            slope = load(slopes, output)
            for entry in patches.rows[channel * size : (channel + 1) * size]:
                start = entry + patches.columns[pixel]
                if is_max:
                    value = load(patches.values, start)
                    is_largest = if_greater(pooled, value, 0, 1)
                    store(input_slopes, start, multiply_add(is_largest, slope, load(input_slopes, start)))
                    slope = if_greater(pooled, value, slope, 0)  # of equal entries the first takes all, as in PyTorch
                else:
                    store(input_slopes, start, multiply_add(1 / size, slope, load(input_slopes, start)))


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
    """Multiply by the activation's derivative. At the output y that is `(1 - y) y`, or for tanh `(1 - y) (1 + y)`."""
    one = outputs.dtype.type(1)
    if kind == RELU:
        for j in range(0, len(outputs), LANES):
            store(slopes, j, if_greater(load(outputs, j), 0, load(slopes, j), 0))
    else:
        for j in range(len(outputs)):
            slopes[j] *= (one - outputs[j]) * (outputs[j] if kind == SIGMOID else one + outputs[j])
