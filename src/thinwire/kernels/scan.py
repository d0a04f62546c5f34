"""The innermost step of top-k selection, in vector instructions, which the compiler does not find by itself.

`append_large` is a Numba intrinsic; `lanes` explains how those are written. This scan has its own count of LANES, as
its table has a row for every subset of them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8


def _set_bits_first(mask: int) -> list[int]:
    set_bits = [lane for lane in range(LANES) if mask & (1 << lane)]
    clear_bits = [lane for lane in range(LANES) if lane not in set_bits]
    return set_bits + clear_bits


SET_BITS = np.array([_set_bits_first(mask) for mask in range(2**LANES)], np.uint32)
"""Row `mask` begins with the places of the bits that are set in `mask`."""


@intrinsic
def append_large(
    typing: Any, row: Any, minus: Any, start: Any, threshold: Any, table: Any, found: Any, count: Any
) -> Any:
    """Append the positions of the large entries among LANES to `found`, and return the new count.

    It does the following without a branch, where `magnitude` is a float's bits without the sign, as an integer:

        for j in range(start, start + LANES):
            if magnitude(row[j] - minus[j]) >= threshold:
                found[count] = j
                count += 1

    `minus` may be None, and `table` is SET_BITS. All LANES places from `found[count]` on are written, so `found`
    needs that many to spare.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Outside this function the arguments' names stand for their types. These are their values.
        row_value, minus_value, start_value, threshold_value, table_value, found_value, count_value = args
        int32 = ir.IntType(32)
        int64 = ir.IntType(64)
        float_bits = ir.IntType(row.dtype.bitwidth)

        def vector_at(array_type: Any, array: Any, index: Any) -> Any:
            data = context.make_array(array_type)(context, builder, array).data
            vector = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        def in_every_lane(value: Any, integer_type: Any) -> Any:
            lanes = ir.Constant(ir.VectorType(integer_type, LANES), None)
            lanes = builder.insert_element(lanes, builder.trunc(value, integer_type), int32(0))
            return builder.shuffle_vector(lanes, lanes, ir.Constant(ir.VectorType(int32, LANES), None))

        values = builder.load(vector_at(row, row_value, start_value), align=1)
        if minus != types.none:
            values = builder.fsub(values, builder.load(vector_at(minus, minus_value, start_value), align=1))

        # Compare all magnitudes at once, and gather the answers in a mask with a bit for each lane.
        bits = builder.bitcast(values, ir.VectorType(float_bits, LANES))
        all_but_sign = int64(2 ** (float_bits.width - 1) - 1)
        magnitudes = builder.and_(bits, in_every_lane(all_but_sign, float_bits))
        is_large = builder.icmp_signed(">=", magnitudes, in_every_lane(threshold_value, float_bits))
        mask = builder.zext(builder.bitcast(is_large, ir.IntType(LANES)), int64)

        # The table's row has the large lanes first. The rest are stored too, but the count moves past only those.
        large_lanes = builder.load(vector_at(table, table_value, builder.mul(mask, int64(LANES))), align=1)
        positions = builder.add(large_lanes, in_every_lane(start_value, int32))
        builder.store(positions, vector_at(found, found_value, count_value), align=1)
        return builder.add(count_value, builder.ctpop(mask))

    return types.int64(row, minus, types.int64, types.int64, table, found, types.int64), generate
