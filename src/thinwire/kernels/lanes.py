"""A value of LANES floats for compiled loops, which stays in the CPU's vector registers.

The compiler finds vector instructions by itself only in long, plain loops, and a small network has short ones. So
`layers` and `products` compute with such values outright, through the five operations here: `load`, `store`, `fill`,
`multiply_add` and `if_greater`. The last two also take a number for an operand, and put it in every lane.

The operations are Numba intrinsics, which only compiled code can call. Numba runs each while it compiles the caller,
with the *types* of the arguments. It returns a signature, and a function that writes the LLVM instructions.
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
CACHE_LINE: Final = 64  # bytes

intrinsic: Callable[..., Any] = extending.intrinsic  # its stub does not know that callers omit the first argument


class Lanes(types.Type):
    """Numba's type for LANES floats of one `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    """Tells Numba to hold `Lanes` as an LLVM vector."""

    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


@compiled()
def aligned_zeros(count: int, like: np.ndarray) -> np.ndarray:
    """Return zeros of the type of `like` that begin at a cache line. A load that straddles two takes twice as long."""
    room = np.zeros(count + LANES, like.dtype)
    bytes_to_next_line = -np.int64(room.ctypes.data) % CACHE_LINE
    start = bytes_to_next_line // room.itemsize
    return room[start : start + count]


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Return `array[start : start + LANES]` of a contiguous array. The bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *args), align=1)

    return Lanes(array.dtype)(array, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Write the values to `array[start : start + LANES]` of a contiguous array. The bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        *place, lanes = args
        builder.store(lanes, _pointer(context, builder, array, *place), align=1)

    return types.none(array, types.int64, Lanes(array.dtype)), generate


@intrinsic
def fill(typing: Any, array: Any, value: Any) -> Any:
    """Return the number in every lane, in the type of the array's entries."""
    return _lanewise(lambda builder, _, lanes: lanes, array, value)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, in one instruction where the CPU has it."""

    def build(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        bits = 32 if vector.element == ir.FloatType() else 64
        signature = ir.FunctionType(vector, [vector] * 3)
        function = get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f{bits}")
        return builder.call(function, operands)

    return _lanewise(build, a, b, c)


@intrinsic
def if_greater(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `a > b` or `a` is NaN, and `otherwise` in the rest. So a maximum keeps NaN."""

    def build(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        is_greater = builder.fcmp_ordered(">", a, b)
        is_nan = builder.fcmp_unordered("uno", a, a)
        return builder.select(builder.or_(is_greater, is_nan), then, otherwise)

    return _lanewise(build, a, b, then, otherwise)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    """Write the instructions for the address of `array[start]`, as a pointer to lanes."""
    data = context.make_array(array_type)(context, builder, array).data
    first = builder.gep(data, [start])
    return builder.bitcast(first, context.get_value_type(Lanes(array_type.dtype)).as_pointer())


def _lanewise(build: Callable[..., Any], *operand_types: Any) -> Any:
    """Make an intrinsic of `build(builder, *operands)`, which gets lanes wherever the caller gave a number.

    The result has the float type of the first operand that is not a number.
    """
    result_type = Lanes(next(kind.dtype for kind in operand_types if not isinstance(kind, types.Number)))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def as_lanes(value: Any, kind: Any) -> Any:
            if not isinstance(kind, types.Number):
                return value
            # LLVM's way to broadcast: put the number in lane 0, and then let every lane read lane 0.
            index = ir.IntType(32)
            empty = ir.Constant(context.get_value_type(result_type), None)
            number = context.cast(builder, value, kind, result_type.dtype)
            in_first_lane = builder.insert_element(empty, number, index(0))
            all_zero = ir.Constant(ir.VectorType(index, LANES), None)
            return builder.shuffle_vector(in_first_lane, empty, all_zero)

        return build(builder, *map(as_lanes, args, signature.args))

    return result_type(*operand_types), generate
