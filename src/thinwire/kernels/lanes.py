"""A value of LANES floats for compiled loops, which stays in the CPU's vector registers.

The compiler finds vectors by itself only in long, plain loops. Wherever these functions want lanes, a number will do.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, register_model

from thinwire.kernels.compiling import compiled

LANES: Final = 16

intrinsic: Callable[..., Any] = extending.intrinsic  # its stub does not know that callers omit the first argument


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


@compiled()
def aligned_zeros(count: int, like: np.ndarray) -> np.ndarray:
    """They begin at a cache line, as a load that straddles two takes twice as long."""
    room = np.zeros(count + LANES, like.dtype)
    start = -np.int64(room.ctypes.data) % 64 // room.itemsize
    return room[start : start + count]


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array[start : start + LANES]` of a contiguous array, whose bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *args), align=1)

    return Lanes(array.dtype)(array, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, array, *args[:2]), align=1)

    return types.none(array, types.int64, Lanes(array.dtype)), generate


@intrinsic
def fill(typing: Any, array: Any, value: Any) -> Any:
    """The number in every lane, in the type of the array's entries."""
    return _lanewise(lambda builder, _, lanes: lanes, array, value)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""

    def build(builder: Any, *operands: Any) -> Any:
        kind = operands[0].type
        name = f"llvm.fmuladd.v{LANES}f{32 if kind.element == ir.FloatType() else 64}"
        return builder.call(get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name), operands)

    return _lanewise(build, a, b, c)


@intrinsic
def if_greater(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `a > b` or `a` is NaN, and `otherwise` in the other lanes."""

    def build(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        wins = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a))
        return builder.select(wins, then, otherwise)

    return _lanewise(build, a, b, then, otherwise)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, context.get_value_type(Lanes(kind.dtype)).as_pointer())


def _lanewise(build: Callable[..., Any], *kinds: Any) -> Any:
    result = Lanes(next(kind.dtype for kind in kinds if not isinstance(kind, types.Number)))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def spread(value: Any, kind: Any) -> Any:
            if not isinstance(kind, types.Number):
                return value
            empty, index = ir.Constant(context.get_value_type(result), None), ir.IntType(32)
            first = builder.insert_element(empty, context.cast(builder, value, kind, result.dtype), index(0))
            return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(index, LANES), None))

        return build(builder, *map(spread, args, signature.args))

    return result(*kinds), generate
