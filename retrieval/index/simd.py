"""SIMD values for numba: `LANES` numbers that are loaded, added and compared as one.

LLVM fits them to whatever registers the processor has. Left to vectorise plain loops, it neither
keeps sums in registers nor computes on bytes, and the search takes several times as long.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from retrieval.index.pages import LANES

type IrBuildFunction = Callable[..., Any]


class SimdVector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANES))


BYTE_VECTOR, FLOAT_VECTOR = SimdVector(types.uint8), SimdVector(types.float32)


def _define_ir(result: Any, arguments: tuple[Any, ...], build: IrBuildFunction) -> Any:
    """Return an intrinsic's signature and code. `build` gets builder, result type and values."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return build(builder, context.get_value_type(result), *values)

    return result(*arguments), generate


def _wrap_llvm(name: str, vector_type: SimdVector, argument_count: int) -> Any:
    """Return the intrinsic `llvm.<name>`, whose arguments and result are all of `vector_type`."""
    symbol = f"llvm.{name}.v{LANES}{'i8' if vector_type == BYTE_VECTOR else 'f32'}"
    arguments = (vector_type,) * argument_count
    return _define_ir(vector_type, arguments, lambda b, *values: _call_llvm(b, symbol, *values))


def _call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@intrinsic
def read_element(_: Any, address: Any, index: Any, dtype: Any) -> Any:
    """One element of the array at `address`."""

    def build(builder: Any, result: Any, operand: Any, offset: Any, _: Any) -> Any:
        pointer = builder.gep(builder.inttoptr(operand, result.as_pointer()), [offset])
        return builder.load(pointer, align=1)

    return _define_ir(dtype.instance_type, (address, index, dtype), build)


@intrinsic
def load(_: Any, address: Any, dtype: Any) -> Any:
    def build(builder: Any, result: Any, operand: Any, _: Any) -> Any:
        return builder.load(builder.inttoptr(operand, result.as_pointer()), align=1)

    return _define_ir(SimdVector(dtype.instance_type), (address, dtype), build)


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def build(builder: Any, result: Any, operand: Any, value: Any) -> Any:
        builder.store(value, builder.inttoptr(operand, value.type.as_pointer()), align=1)
        return result(None)

    return _define_ir(types.none, (address, vector), build)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to read a cache line. An invalid address does no harm."""

    def build(builder: Any, result: Any, operand: Any) -> Any:
        options = map(ir.IntType(32), (0, 3, 1))  # to read, into all levels, data
        pointer = builder.inttoptr(operand, cgutils.voidptr_t)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *options)
        return result(None)

    return _define_ir(types.none, (address,), build)


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """The same number in every lane."""

    def build(builder: Any, result: Any, value: Any) -> Any:
        first = builder.insert_element(result(None), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _define_ir(SimdVector(number), (number,), build)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """The sum of all lanes, in any order."""

    def build(builder: Any, result: Any, x: Any) -> Any:
        total = _call_llvm(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", result, result(0), x)
        total.fastmath.add("reassoc")
        return total

    return _define_ir(types.float32, (FLOAT_VECTOR,), build)


@intrinsic
def subtract_saturating(_: Any, a: Any, b: Any) -> Any:
    """`max(a − b, 0)`."""

    if a == BYTE_VECTOR:
        return _wrap_llvm("usub.sat", BYTE_VECTOR, 2)

    def build(builder: Any, result: Any, x: Any, y: Any) -> Any:
        difference, zero = builder.fsub(x, y), result(None)
        return builder.select(builder.fcmp_ordered(">", difference, zero), difference, zero)

    return _define_ir(a, (a, a), build)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _wrap_llvm("umin", BYTE_VECTOR, 2)


@intrinsic
def to_floats(_: Any, a: Any) -> Any:
    return _define_ir(FLOAT_VECTOR, (BYTE_VECTOR,), lambda b, result, x: b.uitofp(x, result))


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _wrap_llvm("sqrt", FLOAT_VECTOR, 1)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a·b + c`."""
    return _wrap_llvm("fmuladd", FLOAT_VECTOR, 3)


@intrinsic
def any_within(_: Any, a: Any, limit: Any) -> Any:
    """Whether `a ≤ limit` in any lane."""

    def build(builder: Any, result: Any, x: Any, y: Any) -> Any:
        within = builder.fcmp_ordered("<=", x, y)
        return _call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", result, within)

    return _define_ir(types.boolean, (FLOAT_VECTOR, FLOAT_VECTOR), build)


@intrinsic
def _add_vectors(_: Any, a: Any, b: Any) -> Any:
    instruction = "add" if a == BYTE_VECTOR else "fadd"
    return _define_ir(a, (a, a), lambda builder, _, x, y: getattr(builder, instruction)(x, y))


@overload(operator.add)
@overload(operator.iadd)
def _overload_add(a: Any, b: Any) -> Any:
    def add(a: Any, b: Any) -> Any:
        return _add_vectors(a, b)

    return add if isinstance(a, SimdVector) else None
