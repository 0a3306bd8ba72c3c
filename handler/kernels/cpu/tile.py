"""The one inner loop of every GEMM: a few rows of inputs times one panel of weights.

    out[row, :PANEL] = start[row, :PANEL] + sum over k of x[row, k] * weights[k, :PANEL]

Numba cannot keep a tile's sums in vector registers, so the loop is built with its LLVM builder. The weights
are widened in registers, which lets them stay small in memory. A *step* is one run of weight bytes:

    FLOAT32, FLOAT16, BFLOAT16   one k; the panel's outputs in order
    BFLOAT16_SPLIT               one k; each 32-bit lane holds outputs j and j + LANES
    BFLOAT16_PAIRS, INT8         two k, side by side for each output
    INT4                         four k; each 16-bit word holds a nibble for each of four INT8-style vectors
    FLOAT8                       one k; the panel's outputs in order
    FLOAT4                       four k; each output has a 16-bit word, with the first k in its lowest nibble

The formats from INT8 on work in groups of k, and each group of weights follows its PANEL float32 scales.
The float formats take float32 inputs, and BFLOAT16_PAIRS takes bfloat16. The integer formats take int16,
and each row of inputs is followed by one float32 scale per group. INT4 keeps its zero point in the low bits
of the scale.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .numba_internals import cgutils
from .target import HAS_AVX2, HAS_AVX512, LANES, PANEL, TILE_ROWS, routine

FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_SPLIT, BFLOAT16_PAIRS, INT8, INT4, FLOAT8, FLOAT4 = range(9)
# For each format: how many k a step covers, and its bytes.
STEP_DEPTH = (1, 1, 1, 1, 2, 2, 4, 1, 4)
STEP_BYTES = (4 * PANEL, 2 * PANEL, 2 * PANEL, 2 * PANEL, 4 * PANEL, 2 * PANEL, 2 * PANEL, PANEL, 2 * PANEL)
# FLOAT8 and FLOAT4 are widened by moving their bits into a float16, whose exponent has a larger bias.
# Their scales make up for it.
EXPONENT_SHIFT = {FLOAT8: 2.0**8, FLOAT4: 2.0**14}
ZERO_POINT_MASK = 31
CACHE_LINE = 64

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_I32, LANES)
_WORDS = ir.VectorType(_I16, 2 * LANES)
_SHORTS = ir.VectorType(_I16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _filled(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


class _TileBuilder:
    """Emits the loop for one format and one number of rows."""

    def __init__(self, builder: ir.IRBuilder, layout: int, rows: int, arguments: list[ir.Value]) -> None:
        self.builder, self.layout, self.rows = builder, layout, rows
        self.x, self.x_stride, weights, self.weight_stride, self.steps, self.groups = arguments[:6]
        self.start, self.start_stride, self.out, self.out_stride, ahead, self.ahead_stride = arguments[6:]
        self.weights = cgutils.alloca_once_value(builder, weights)
        self.inputs = cgutils.alloca_once_value(builder, self.x)
        self.ahead = cgutils.alloca_once_value(builder, ahead)
        self.is_integer = layout in (INT8, INT4)
        self.sum_type = _INTS if self.is_integer else _FLOATS
        self.cells = [(row, half) for row in range(rows) for half in range(2)]
        # With few rows, several sets of sums take turns, so that no multiply waits for the one before.
        sets = 1 if self.is_integer or layout == FLOAT4 else max(1, 4 // rows)
        self.sums = [
            {cell: cgutils.alloca_once(builder, self.sum_type) for cell in self.cells} for _ in range(sets)
        ]
        self.zero_points: list[ir.Value] = []

    def emit(self) -> None:
        if self.layout >= INT8:
            self._emit_groups()
            return
        self._accumulate()
        for cell in self.cells:
            total = self._load(self._cell(self.start, self.start_stride, cell), _FLOATS)
            for sums in self.sums:
                total = self.builder.fadd(total, self.builder.load(sums[cell]))
            self._store(total, cell)

    def _emit_groups(self) -> None:
        builder = self.builder
        for cell in self.cells:
            self._store(self._load(self._cell(self.start, self.start_stride, cell), _FLOATS), cell)
        row_bytes = builder.mul(builder.mul(self.steps, self.groups), _I64(2 * STEP_DEPTH[self.layout]))
        with cgutils.for_range(builder, self.groups) as group:
            header = self._advance(self.weights, _I64(4 * PANEL))
            halves = [self._offset(header, 4 * LANES * half) for half in range(2)]
            if self.layout == INT4:
                low = [builder.and_(self._load(at, _INTS), _filled(_INTS, ZERO_POINT_MASK)) for at in halves]
                doubled = [builder.or_(each, builder.shl(each, _filled(_INTS, 16))) for each in low]
                self.zero_points = [builder.bitcast(each, _WORDS) for each in doubled]
            self._accumulate()
            input_scales = builder.add(builder.add(self.x, row_bytes), builder.mul(group.index, _I64(4)))
            for row, half in self.cells:
                scale = self._load(halves[half], _INTS)
                if self.layout == INT4:
                    scale = builder.and_(scale, _filled(_INTS, ~ZERO_POINT_MASK))
                scale = builder.bitcast(scale, _FLOATS)
                total = reduce(builder.fadd, (builder.load(sums[row, half]) for sums in self.sums))
                if self.is_integer:
                    total = builder.fmul(builder.sitofp(total, _FLOATS), scale)
                    scale = self._broadcast(input_scales, row, _FLOATS)
                before = self._load(self._cell(self.out, self.out_stride, (row, half)), _FLOATS)
                self._store(self._fma(total, scale, before), (row, half))

    def _accumulate(self) -> None:
        builder = self.builder
        for sums in self.sums:
            for slot in sums.values():
                builder.store(_filled(self.sum_type, 0), slot)
        # Unrolled, a full tile of integers would run out of registers.
        unroll = 1 if self.layout == FLOAT4 or (self.is_integer and self.rows > TILE_ROWS // 2) else 4
        with cgutils.for_range(builder, builder.udiv(self.steps, _I64(unroll))):
            for turn in range(unroll):
                covered = turn * STEP_BYTES[self.layout]
                if covered % CACHE_LINE == 0:
                    for _ in range(max(1, STEP_BYTES[self.layout] // CACHE_LINE)):
                        self._prefetch(min(CACHE_LINE, unroll * STEP_BYTES[self.layout]))
                self._step(self.sums[turn % len(self.sums)])
        with cgutils.for_range(builder, builder.urem(self.steps, _I64(unroll))):
            self._step(self.sums[0])

    def _step(self, sums: dict[tuple[int, int], ir.Value]) -> None:
        builder = self.builder
        at = self._advance(self.weights, self.weight_stride)
        for part in range({INT4: 2, FLOAT4: 4}.get(self.layout, 1)):
            weights = [self._widen(at, part, half) for half in range(2)]
            inputs = self._advance(self.inputs, _I64(4))
            for row in range(self.rows):
                value = self._broadcast(inputs, row, self.sum_type)
                for half in range(2):
                    slot = sums[row, half]
                    builder.store(self._multiply_add(value, weights[half], builder.load(slot)), slot)

    def _widen(self, at: ir.Value, part: int, half: int) -> ir.Value:
        builder, layout = self.builder, self.layout
        if layout == BFLOAT16_SPLIT:
            both = self._load(at, _INTS)
            bits = (
                builder.and_(both, _filled(_INTS, -65536)) if half else builder.shl(both, _filled(_INTS, 16))
            )
            return builder.bitcast(bits, _FLOATS)
        if layout == INT4:
            codes = builder.lshr(self._load(at, _WORDS), _filled(_WORDS, 4 * (2 * part + half)))
            return builder.sub(builder.and_(codes, _filled(_WORDS, 15)), self.zero_points[half])
        at = self._offset(at, half * STEP_BYTES[layout] // 2)
        if layout == FLOAT16:
            return builder.fpext(self._load(at, _HALVES), _FLOATS)
        if layout == BFLOAT16:
            bits = builder.zext(self._load(at, _SHORTS), _INTS)
            return builder.bitcast(builder.shl(bits, _filled(_INTS, 16)), _FLOATS)
        if layout == INT8:
            return builder.sext(self._load(at, ir.VectorType(_I8, 2 * LANES)), _WORDS)
        if layout == FLOAT8:
            bits = builder.sext(self._load(at, ir.VectorType(_I8, LANES)), _SHORTS)
            return self._from_float16(builder.shl(bits, _filled(_SHORTS, 7)), 0xBF80)
        if layout == FLOAT4:
            bits = builder.shl(self._load(at, _SHORTS), _filled(_SHORTS, 12 - 4 * part))
            return self._from_float16(builder.ashr(bits, _filled(_SHORTS, 3)), 0x8E00)
        return self._load(at, _FLOATS)

    def _from_float16(self, bits: ir.Value, mask: int) -> ir.Value:
        bits = self.builder.and_(bits, _filled(_SHORTS, mask - 0x10000))
        return self.builder.fpext(self.builder.bitcast(bits, _HALVES), _FLOATS)

    def _multiply_add(self, value: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        builder = self.builder
        if self.layout == BFLOAT16_PAIRS:
            pairs = [builder.bitcast(each, ir.VectorType(_BFloat(), 2 * LANES)) for each in (value, weights)]
            return self._call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)
        if not self.is_integer:
            return self._fma(value, weights, total)
        words = builder.bitcast(value, _WORDS)
        if HAS_AVX2:
            name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
            total = builder.add(total, self._call(name, _INTS, words, weights))
            # An empty barrier: LLVM would regroup the integer sums, and run out of registers.
            return builder.asm(ir.FunctionType(_INTS, [_INTS]), "", "=v,0", [total], side_effect=True)
        wide = ir.VectorType(_I32, 2 * LANES)
        products = builder.mul(builder.sext(words, wide), builder.sext(weights, wide))
        for first in range(2):
            lanes = ir.Constant(_INTS, list(range(first, 2 * LANES, 2)))
            total = builder.add(total, builder.shuffle_vector(products, products, lanes))
        return total

    def _fma(self, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        return self._call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, left, right, total)

    def _prefetch(self, bytes_read: int) -> None:
        stride = self.builder.udiv(self.ahead_stride, _I64(CACHE_LINE // bytes_read))
        pointer = self.builder.inttoptr(self._advance(self.ahead, stride), _I8.as_pointer())
        # So few rows are a whole GEMM, which prefetches only what it is about to read.
        read, data, locality = _I32(0), _I32(1), _I32(3 if self.rows < TILE_ROWS // 2 else 2)
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, shape, name), arguments)

    def _advance(self, cursor: ir.Value, stride: ir.Value) -> ir.Value:
        at = self.builder.load(cursor)
        self.builder.store(self.builder.add(at, stride), cursor)
        return at

    def _offset(self, address: ir.Value, count: int) -> ir.Value:
        return self.builder.add(address, _I64(count))

    def _cell(self, base: ir.Value, stride: ir.Value, cell: tuple[int, int]) -> ir.Value:
        row, half = cell
        return self._offset(self.builder.add(base, self.builder.mul(stride, _I64(row))), 4 * LANES * half)

    def _load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def _store(self, value: ir.Value, cell: tuple[int, int]) -> None:
        address = self._cell(self.out, self.out_stride, cell)
        self.builder.store(value, self.builder.inttoptr(address, _FLOATS.as_pointer()), align=1)

    def _broadcast(self, inputs: ir.Value, row: int, vector: ir.VectorType) -> ir.Value:
        value = self._load(self._cell(inputs, self.x_stride, (row, 0)), vector.element)
        single = self.builder.insert_element(ir.Constant(vector, ir.Undefined), value, _I32(0))
        return self.builder.shuffle_vector(single, single, _filled(_INTS, 0))


class _BFloat(ir.Type):
    """LLVM's bfloat type, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


@intrinsic(prefer_literal=True)
def _tile(_: Any, layout: Any, rows: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[2])
        done = builder.append_basic_block()
        switch = builder.switch(values[1], done)
        for count in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_I64(count), case)
            builder.position_at_end(case)
            _TileBuilder(builder, layout.literal_value, count, unpacked).emit()
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(layout, types.int64, types.UniTuple(types.int64, 12)), emit


@routine
def tile(layout: Any, rows: int, x: Any, weights: Any, start: Any, out: Any, ahead: Any) -> None:
    """Multiply up to TILE_ROWS rows. `layout` must be a constant, and every stride is in bytes.

    `x`, `start` and `out` are (address, row stride). `weights` is (address, step stride, steps in a group,
    groups). `ahead` is (address, stride): memory to prefetch, one stride for each cache line of weights read.
    """
    _tile(layout, rows, x + weights + start + out + ahead)
