"""A hint to the CPU that memory will soon be read. It is a Numba intrinsic; `lanes` explains how those are written."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, int32_t

from thinwire.kernels.lanes import intrinsic

# LLVM's arguments after the address.
FOR_READING = int32_t(0)
INTO_NEAREST_CACHE = int32_t(3)
IS_DATA = int32_t(1)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` of a flat, contiguous array into the cache. An index out of bounds does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array_value, index_value = args
        data = context.make_array(array)(context, builder, array_value).data
        address = builder.bitcast(builder.gep(data, [index_value]), ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32_t, int32_t, int32_t])
        function = get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, FOR_READING, INTO_NEAREST_CACHE, IS_DATA])

    return types.none(array, types.int64), generate
