"""One step of the scan for large magnitudes, in vector instructions, which the compiler does not find by itself."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8
SET_BITS = np.array([sorted(range(LANES), key=lambda lane: not mask >> lane & 1) for mask in range(256)], np.uint32)
"""Row `mask` begins with the places of the bits that are set in `mask`."""


@intrinsic
def append_large(
    typing: Any, row: Any, minus: Any, start: Any, threshold: Any, table: Any, found: Any, count: Any
) -> Any:
    """For the LANES entries of `row - minus` from `start`: write the positions of those whose magnitude's bits reach
    `threshold` to `found[count:]`, and return the new count. `found` needs LANES spare places; `table` is SET_BITS."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def vector_at(argument: int, index: Any) -> Any:
            kind = signature.args[argument]
            first = builder.gep(context.make_array(kind)(context, builder, args[argument]).data, [index])
            return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer())

        def in_every_lane(value: Any, kind: Any) -> Any:
            lanes = ir.Constant(ir.VectorType(kind, LANES), None)
            lanes = builder.insert_element(lanes, builder.trunc(value, kind), ir.IntType(32)(0))
            return builder.shuffle_vector(lanes, lanes, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))

        integer, word = ir.IntType(row.dtype.bitwidth), ir.IntType(64)
        values = builder.load(vector_at(0, args[2]), align=1)
        if minus != types.none:
            values = builder.fsub(values, builder.load(vector_at(1, args[2]), align=1))
        bits = builder.bitcast(values, ir.VectorType(integer, LANES))
        magnitudes = builder.and_(bits, in_every_lane(word(2 ** (integer.width - 1) - 1), integer))
        passing = builder.icmp_signed(">=", magnitudes, in_every_lane(args[3], integer))
        mask = builder.zext(builder.bitcast(passing, ir.IntType(LANES)), word)
        places = builder.load(vector_at(4, builder.mul(mask, word(LANES))), align=1)
        builder.store(builder.add(places, in_every_lane(args[2], ir.IntType(32))), vector_at(5, args[6]), align=1)
        return builder.add(args[6], builder.ctpop(mask))

    return types.int64(row, minus, types.int64, types.int64, table, found, types.int64), generate
