"""Normal numbers from random bits, by Box and Muller's method: a point at a random radius and a random angle.

    radius = sqrt(-2 log u),  u = (|radius_bits| + 1) / 2⁶³
    angle  = π angle_bits / 2³¹

The radius takes 63 bits, so that the tails reach to over nine deviations even in float32. In float32 a compiled loop
does the work. It has its own series for the logarithm, the sine and the cosine, as those of the C library would keep it
from using vector instructions.
"""

import math

import numpy as np
import torch
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

F = np.float32
BITS_OF_ROOT_HALF = int(F(math.sqrt(0.5)).view(np.int32))
MANTISSA_BITS = 23

# Taylor series in the square of their argument, from the highest power down. Each is exact to float32 where it is used.
ATANH_SERIES = tuple(F(1 / power) for power in (9, 7, 5, 3, 1))
SINE_SERIES = tuple(F((-1) ** (power // 2) / math.factorial(power)) for power in (13, 11, 9, 7, 5, 3, 1))
COSINE_SERIES = tuple(F((-1) ** (power // 2) / math.factorial(power)) for power in (12, 10, 8, 6, 4, 2, 0))


def fill_normal(noise: Tensor, radius_bits: np.ndarray, angle_bits: np.ndarray, deviations: Tensor) -> None:
    """Fill each row of `noise` with normal numbers of that row's standard deviation.

    The bits are int64 and int32, with one column for every two of `noise`, rounded up. A row gets first the cosines of
    its points, and then their sines.
    """
    pairs = radius_bits.shape[1]
    rest = noise.shape[1] - pairs
    if noise.dtype == torch.float32 and kernels.is_compiled(noise):
        points = np.empty((len(noise), 2, pairs), F)
        _points(radius_bits, angle_bits, deviations.numpy(), points)
        noise.copy_(torch.from_numpy(points).flatten(1)[:, : pairs + rest])
        return
    uniform = torch.from_numpy(radius_bits).to(noise).abs_().add_(1).mul_(2.0**-63)
    radius = uniform.log_().mul_(-2).sqrt_().mul_(deviations[:, None])
    angle = torch.from_numpy(angle_bits).to(noise).mul_(math.pi * 2.0**-31)
    torch.mul(radius, angle.cos(), out=noise[:, :pairs])
    torch.mul(radius[:, :rest], angle.sin_()[:, :rest], out=noise[:, pairs:])


@compiled(error_model="numpy", fastmath={"contract"})
def _points(radius_bits: np.ndarray, angle_bits: np.ndarray, deviations: np.ndarray, points: np.ndarray) -> None:
    for i in range(len(points)):
        deviation = deviations[i]
        for j in range(radius_bits.shape[1]):
            uniform = (abs(F(radius_bits[i, j])) + F(1)) * F(2.0**-63)
            radius = deviation * np.sqrt(F(-2) * _log(uniform))
            half_angle = F(angle_bits[i, j]) * F(math.pi * 2.0**-32)
            sine = half_angle * _series(SINE_SERIES, half_angle * half_angle)
            cosine = _series(COSINE_SERIES, half_angle * half_angle)
            points[i, 0, j] = radius * (cosine * cosine - sine * sine)
            points[i, 1, j] = radius * F(2) * sine * cosine


@compiled(inline="always")
def _log(u: np.float32) -> np.float32:
    """Split `u` into a power of two and a mantissa `m` near 1, whose logarithm is `2 atanh((m - 1) / (m + 1))`."""
    bits = F(u).view(np.int32)
    exponent = np.int32(np.int32(bits - BITS_OF_ROOT_HALF) >> MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << MANTISSA_BITS)).view(np.float32)
    ratio = (mantissa - F(1)) / (mantissa + F(1))
    return F(exponent) * F(math.log(2)) + F(2) * ratio * _series(ATANH_SERIES, ratio * ratio)


@compiled(inline="always")
def _series(coefficients: tuple[np.float32, ...], square: np.float32) -> np.float32:
    total = F(0)
    for coefficient in coefficients:
        total = total * square + coefficient
    return total
