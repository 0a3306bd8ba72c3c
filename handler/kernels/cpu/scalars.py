"""Small operations that Numba lacks. Kernels take addresses, which cost far less to pass than arrays."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .numba_internals import cgutils
from .target import routine


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return cast


def _reinterpret(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return cast


floats = _pointer_to(types.float32)
shorts = _pointer_to(types.int16)
ints = _pointer_to(types.int32)
longs = _pointer_to(types.int64)
bits_of = _reinterpret(types.float32, types.int32)
float_from = _reinterpret(types.int32, types.float32)


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The next piece of work for this thread. A thread that was held up then simply does less."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, ir.Constant(ir.IntType(64), 1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """A use of an array that is otherwise reached by its address alone, and so would be freed early."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Any:
    """A maximum that need not respect NaN, so that loops over it vectorize."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        maximum = cgutils.get_or_insert_function(builder.module, shape, "llvm.maxnum.f32")
        return builder.call(maximum, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


@routine
def to_bfloat16(value: Any) -> Any:
    """The bits of the nearest bfloat16, ties to even."""
    bits = bits_of(value)
    return np.int16(np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


_LOG2_E = np.float32(1 / np.log(2))
_LIMIT = np.float32(126)
# Taylor terms of 2**x, which on [-0.5, 0.5] are good to float32's last bit or two.
_C1, _C2, _C3, _C4, _C5, _C6 = np.cumprod(np.log(2) / np.arange(1, 7)).astype(np.float32)
ONE = np.float32(1)


@routine
def exp(value: Any) -> Any:
    """A float32 exponential made of operations that vectorize. It saturates, and passes NaN on."""
    power = value * _LOG2_E
    power = -_LIMIT if power < -_LIMIT else power
    power = _LIMIT if power > _LIMIT else power
    whole = np.rint(power)
    x = power - whole
    fraction = ONE + x * (_C1 + x * (_C2 + x * (_C3 + x * (_C4 + x * (_C5 + x * _C6)))))
    return fraction * float_from(np.int32((np.int32(whole) + 127) << 23))


@routine
def sigmoid(value: Any) -> Any:
    return ONE / (ONE + exp(-value))


# Abramowitz and Stegun's 26.2.17, with the density's constant factor in the terms. It errs by under 1e-7.
_P, _HALF = np.float32(0.2316419), np.float32(0.5)
_B1, _B2, _B3, _B4, _B5 = (
    np.array([0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]) / np.sqrt(2 * np.pi)
).astype(np.float32)


@routine
def normal_cdf(value: Any) -> Any:
    t = ONE / (ONE + _P * abs(value))
    tail = t * (_B1 + t * (_B2 + t * (_B3 + t * (_B4 + t * _B5)))) * exp(-_HALF * value * value)
    return tail if value < 0 else ONE - tail
