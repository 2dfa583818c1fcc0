"""Instructions that Numba does not find by itself. They are in LLVM's own terms, so every processor has them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: Bytes that `greater_bytes` compares. It is also a line of the cache.
LINE = 64
#: Values that `below` compares.
MASK = 32
#: Values that `dot` multiplies.
SPAN = 128
#: The outputs of `integer_tile`.
TILE_ROWS, TILE_COLUMNS = 4, 32
#: Registers of sums for each row. With the operands, that fills the 16 of AVX2.
_REGISTERS = 2
_INT16 = ir.IntType(16)


def _lanes(context: Any) -> int:
    """The 32-bit values in a register of the processor that is compiled for. No result depends on it."""
    _, _, features = context.codegen().magic_tuple()
    return 16 if "+avx512bw" in features else 8


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _pick(builder: Any, vector: Any, places: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, len(places))(list(places)))


def _repeated(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, cgutils.int32_t(0))
    return _pick(builder, vector, [0] * count)


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """For two vectors of int16, the int32 sum of each two neighbouring products. x86 has one instruction for it."""
    count = left.type.count
    terms = builder.mul(*(builder.sext(own, ir.VectorType(cgutils.int32_t, count)) for own in (left, right)))
    return builder.add(*(_pick(builder, terms, range(first, count, 2)) for first in (0, 1)))


def _load_pair(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> list[Any]:
    """The arguments are an array and a flat offset, twice."""
    addresses = [_address(context, builder, signature.args[at], *values[at : at + 2]) for at in (0, 2)]
    return [builder.load(builder.bitcast(address, vector.as_pointer()), align=1) for address in addresses]


@intrinsic
def greater_bytes(typing: Any, left: Any, left_start: Any, right: Any, right_start: Any) -> Any:
    """A bit for each of `LINE` bytes from these flat offsets, set where the left one is greater."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lines = _load_pair(context, builder, signature, values, ir.VectorType(ir.IntType(8), LINE))
        return builder.bitcast(builder.icmp_unsigned(">", *lines), ir.IntType(LINE))

    return types.int64(left, types.intp, right, types.intp), build


@intrinsic
def below(typing: Any, values: Any, start: Any, bound: Any) -> Any:
    """A bit for each of `MASK` signed integers from this offset, set where it is below `bound`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(arguments[2].type, MASK)
        address = builder.bitcast(_address(context, builder, values, *arguments[:2]), vector.as_pointer())
        less = builder.icmp_signed("<", builder.load(address, align=1), _repeated(builder, arguments[2], MASK))
        return builder.zext(builder.bitcast(less, ir.IntType(MASK)), ir.IntType(64))

    return types.int64(values, types.intp, values.dtype), build


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def dot(typing: Any, left: Any, left_start: Any, right: Any, right_start: Any) -> Any:
    """The inner product of `SPAN` int16 from these flat offsets. A loop this short is mostly its own overhead."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        spans = _load_pair(context, builder, signature, values, ir.VectorType(_INT16, SPAN))
        terms = _multiply_pairs(builder, *spans)
        while (half := terms.type.count // 2) > 0:
            terms = builder.add(*(_pick(builder, terms, range(at, at + half)) for at in (0, half)))
        return builder.extract_element(terms, cgutils.int32_t(0))

    return types.int32(left, types.intp, right, types.intp), build


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set."""
    return bits(bits), lambda context, builder, signature, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start to load the line at this flat offset."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature.args[0], *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read, soon, as_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [address, to_read, soon, as_data])

    return types.void(array, types.intp), build


@intrinsic
def integer_tile(typing: Any, rows: Any, first_row: Any, panels: Any, panel: Any, sums: Any) -> Any:
    """Multiplies `TILE_ROWS` int16 rows by a panel of weights, into their place in the int32 `sums`.

    `rows` are (any, inputs), and `panels` (any, inputs / 2, TILE_COLUMNS, 2): one instruction multiplies two inputs.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, panels, sums = (context.make_array(signature.args[at])(context, builder, values[at]) for at in (0, 2, 4))
        first_row, panel, steps = values[1], values[3], builder.extract_value(panels.shape, 1)
        count, constant = _lanes(context), steps.type
        lanes, halves = ir.VectorType(cgutils.int32_t, count), ir.VectorType(_INT16, 2 * count)
        parts = TILE_COLUMNS // count
        own_rows = [builder.add(first_row, constant(row)) for row in range(TILE_ROWS)]
        stride = builder.mul(builder.extract_value(panels.shape, 0), constant(parts))

        def at(array: Any, kind: Any, major: Any, stride: Any, minor: Any) -> Any:
            start = builder.bitcast(array.data, kind.as_pointer())
            return builder.gep(start, [builder.add(builder.mul(major, stride), minor)])

        for first_part in range(0, parts, _REGISTERS):
            places = product(range(TILE_ROWS), range(first_part, first_part + _REGISTERS))
            totals = {place: cgutils.alloca_once_value(builder, lanes(None)) for place in places}
            with cgutils.for_range(builder, steps) as loop:
                step = builder.add(builder.mul(panel, steps), loop.index)
                for (row, part), total in totals.items():
                    pair = builder.load(at(rows, cgutils.int32_t, own_rows[row], steps, loop.index), align=2)
                    weights = builder.load(at(panels, halves, step, constant(parts), constant(part)), align=2)
                    terms = _multiply_pairs(builder, builder.bitcast(_repeated(builder, pair, count), halves), weights)
                    builder.store(builder.add(builder.load(total), terms), total)
            for (row, part), total in totals.items():
                column = builder.add(builder.mul(panel, constant(parts)), constant(part))
                builder.store(builder.load(total), at(sums, lanes, own_rows[row], stride, column), align=4)

    return types.void(rows, types.intp, panels, types.intp, sums), build
