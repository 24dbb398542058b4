"""The table of rules for ATen's operators, and what the rules build with.

A rule takes an `AtenBuilder` and all the operator's arguments in the order of its schema, but for those that only say
what kind of tensor the result is. A tensor is a `Symbol`, and so is a number that may change. It returns the result, or
a list of the results and then the new values of what it writes. An operator that works in place has the rule of its
twin. A rule that refuses leaves the operator to its decomposition, or else to PyTorch.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from minifw.io.building.fusions import fuse
from minifw.io.building.operator_builder import OperatorBuilder
from minifw.io.building.symbols import Symbol
from minifw.io.building.tables import Rule, registering
from minifw.io.pytorch.facts import SYMBOLIC, TensorFacts
from minifw.proto.tensors import data_type_of
from minifw.tensor_types import BOOL, FLOAT32, FLOAT64, INT64, DType

RULES: dict[str, Rule] = {}
"""By names such as "add.Tensor". The default overload has no suffix."""
translates = registering(RULES)
NO_RULE = "minifw has no such operator"

DTYPES = {
    getattr(torch, name): np.dtype(name) for name in ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
}
DTYPES[torch.bfloat16] = FLOAT32
"""Under autocast. Its products then round their factors, and nothing else is rounded."""

Operand = Symbol | float
Size = Symbol | int

_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_NUMBER_TYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}


def rule_name(node: Node) -> str:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return str(target.__name__)
    name = target._opname if target.namespace == "aten" else target.name()
    if target._schema.is_mutable:
        name = "__" + name.removeprefix("__i") if name.startswith("__i") else name.removesuffix("_")
    return f"{name}.{target._overloadname}".removesuffix(".default")


def arguments_of(node: Node) -> dict[str, Any]:
    """Of an ATen operator, with the defaults filled in."""
    schema: Any = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def rule_arguments(node: Node) -> list[Any]:
    if isinstance(node.target, torch._ops.OpOverload):
        return [value for name, value in arguments_of(node).items() if name not in _OF_THE_RESULT]
    return list(node.args) if node.target is operator.getitem else [node.target, *node.args]


def gradient_inputs(node: Node) -> list[Node]:
    """Those to which it may pass a gradient."""
    name = rule_name(node)
    takes_only_shapes = name.startswith("new_") or (name.endswith("_like") and "::" not in name)
    return [] if takes_only_shapes or name == "detach" else node.all_input_nodes


def symbol_for(name: str, x: Any) -> Symbol:
    """For `TensorFacts` or a symbolic number."""
    if isinstance(x, SYMBOLIC):
        return Symbol(name, (), _NUMBER_TYPES[type(x)])
    assert isinstance(x, TensorFacts)
    sizes = (size if isinstance(size, int) else size.node.maybe_as_int() for size in x.shape)
    return Symbol(name, tuple(sizes), DTYPES[x.dtype])


class AtenBuilder(OperatorBuilder):
    def __init__(self, taken: Iterable[str]) -> None:
        super().__init__(taken, fuse)
        self.result = Symbol("")
        """The type of the first result of the operator that is being translated."""
        self.result_count = 1
        self.needs_grad = False
        """Whether a gradient may flow back through it. If not, a rule need not mind what that does at a tie."""
        self.numbers: set[Symbol] = set()
        """Those that stand for Python's numbers."""

    def cast(self, x: Operand, dtype: DType | None = None) -> Symbol:
        """By default to the type of the result."""
        dtype = dtype or self.result.dtype
        if not isinstance(x, Symbol):
            with np.errstate(over="ignore"):
                return self.constant(np.array(x).astype(dtype))
        if x.dtype == dtype:
            return x
        y = self.op("Cast", x, to=data_type_of(dtype), from_type=data_type_of(x.dtype))
        return self.typed(y, dtype, x.shape)

    def typed(self, y: Symbol, dtype: DType, shape: Any = None) -> Symbol:
        """What a rule builds has no known type, unless it says so."""
        y.dtype = dtype
        y.shape = y.shape if shape is None else shape
        return y

    def size(self, x: Symbol, axis: int) -> Size:
        if x.shape[axis] is not None:
            return int(x.shape[axis])
        return self.typed(self.op("Shape", x, axes=[axis % x.ndim]), INT64, (1,))

    def integers(self, sizes: Sequence[Size]) -> Symbol:
        """As one vector."""
        if not any(isinstance(size, Symbol) for size in sizes):
            return self.constant(sizes, INT64)
        parts = [self.reshape(n, [1]) if isinstance(n, Symbol) else self.constant([n], INT64) for n in sizes]
        return self.op("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def where(self, condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
        return self.op("Where", condition, a, b, broadcast=1)

    def filled(self, like: Symbol, value: Operand) -> Symbol:
        """In the shape of `like` and the type of the result."""
        return self.op("Expand", self.cast(value), self.shape_of(like))

    def shape_of(self, x: Symbol) -> Symbol:
        return self.op("Shape", x) if x.shape is None or None in x.shape else self.constant(x.shape, INT64)

    def positions(self, count: Size) -> Symbol:
        """The int64 from 0 up to `count`."""
        stop = self.reshape(count, ()) if isinstance(count, Symbol) else self.constant(count, INT64)
        return self.typed(self.op("Range", stop), INT64)
