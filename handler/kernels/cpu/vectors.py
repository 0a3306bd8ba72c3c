"""PANEL float32 values that stay in registers, for loops that Numba would not vectorize by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .numba_internals import cgutils
from .target import PANEL

VECTOR_BYTES = 4 * PANEL

_FLOATS = ir.VectorType(ir.FloatType(), PANEL)
_I32 = ir.IntType(32)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Any, *fastmath: str) -> ir.Value:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, shape, name), arguments, fastmath=fastmath
    )


@intrinsic
def load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _FLOATS.as_pointer()), align=4)

    return _VECTOR(types.int64), emit


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _FLOATS.as_pointer()), align=4)

    return types.void(types.int64, _VECTOR), emit


@intrinsic
def broadcast(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), arguments[0], _I32(0))
        return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(_I32, PANEL), [0] * PANEL))

    return _VECTOR(types.float32), emit


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, arguments: builder.fadd(*arguments)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """It need not respect NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _VECTOR(_VECTOR, _VECTOR), emit


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.vector.reduce.fmax.v{PANEL}f32", ir.FloatType(), arguments, "nnan")

    return types.float32(_VECTOR), emit


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{PANEL}f32", ir.FloatType()(0)
        return _call(builder, name, ir.FloatType(), [zero, *arguments], "reassoc")

    return types.float32(_VECTOR), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{PANEL}f32", _FLOATS, arguments)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a vector into the second-level cache. Any address will do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        read, locality, data = _I32(0), _I32(2), _I32(1)
        for offset in range(0, VECTOR_BYTES, 64):
            line = builder.add(arguments[0], ir.IntType(64)(offset))
            pointer = builder.inttoptr(line, ir.IntType(8).as_pointer())
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, read, locality, data])

    return types.void(types.int64), emit
