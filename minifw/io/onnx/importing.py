"""ONNX to nets.

Rules see full shapes, so that arithmetic on shapes folds away. A model with free dimensions is converted at several
sizes. The results must be the same net, but for the shapes of its Reshape operators, which can leave a size open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from minifw.io.mobile_exporter import assemble
from minifw.io.onnx.folding import FOLDED, Budget, Folder, OverBudget
from minifw.io.onnx.fusions import fuse
from minifw.io.onnx.net_builder import NetBuilder, definition
from minifw.io.onnx.reading import DOMAINS, Inputs, label_of, read_attributes, read_inputs, read_model
from minifw.io.onnx.rules import IMPORTS, ConversionError, Step, Symbol, needed_steps, unsupported_attributes
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.files import FormatError
from minifw.proto.tensors import data_type_of
from minifw.refusals import Refusal, require
from minifw.tensor_types import TensorType
from minifw.workspace.model import FREE

_TRIALS = [(13, 256, 384), (17, 224, 224), (19, 255, 127), (23, 64, 96)]
"""A batch size and two sides. Primes equal no other size by chance, and 255 is odd however often it is halved."""
_FIX_SIZES = "give the sizes (input_shapes, or --shape)"


class _Importer:
    def __init__(self, model: Any) -> None:
        self.label, (self.model, self.opset) = label_of(model), read_model(model)
        self.graph, self.context = self.model.graph, onnx.checker.C.CheckerContext()
        self.context.ir_version, self.context.opset_imports = onnx.IR_VERSION, dict.fromkeys(DOMAINS, self.opset)
        self.names = {x.name for x in (*self.graph.input, *self.graph.output)} | {
            x.name for x in self.graph.initializer
        }
        self.names.update(name for node in self.graph.node for name in (*node.input, *node.output, node.op_type))
        if not all(isinstance(name, str) for name in self.names):
            raise FormatError(f"{self.label} is damaged: it has names that are not UTF-8")
        try:
            self.arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        except (ValueError, TypeError, KeyError) as problem:
            raise FormatError(f"{self.label} has a damaged weight: {problem}") from None
        self.nbytes = sum(x.nbytes for x in self.arrays.values()) + sum(node.ByteSize() for node in self.graph.node)

    def _unsupported(self, node: onnx.NodeProto) -> list[str]:
        """What is wrong with a node, whatever its inputs are."""
        if node.domain not in DOMAINS or (node.op_type not in IMPORTS and node.op_type not in FOLDED):
            return ["the operator is not supported" + (f" (domain {node.domain})" if node.domain else "")]
        rule = IMPORTS.get(node.op_type)
        if not (problems := list(unsupported_attributes(rule, read_attributes(node))) if rule else []):
            onnx.checker.check_node(node, self.context)
        return problems

    def _outputs(self, g: NetBuilder, folder: Folder, node: onnx.NodeProto, inputs: list[Any]) -> list[Symbol]:
        if node.op_type in FOLDED and all(x is None or x.constant is not None for x in inputs):
            return [g.constant(y) for y in folder.fold(node, inputs)]
        require(node.op_type in IMPORTS, "the operator is supported only on constants")
        for x in filter(None, inputs):
            data_type_of(x.dtype)
        results = IMPORTS[node.op_type](g, *inputs, **read_attributes(node))
        results = results if isinstance(results, list) else [results]
        if extra := [name for name in node.output[len(results) :] if name]:
            raise Refusal(f"its output {extra[0]!r} is not supported")
        return results

    def convert(self, types: Mapping[str, TensorType]) -> list[Step]:
        g, folder = NetBuilder(self.names, self.opset, fuse), Folder(self.opset, Budget(self.label, self.nbytes))
        stored, weights = Budget(self.label, self.nbytes), set[Symbol]()
        known = {name: Symbol(name, x.shape, x.dtype, x) for name, x in self.arrays.items()}
        known |= {name: Symbol(name, x.shape, x.dtype) for name, x in types.items()}
        defined, problems = {"", *known}, list[tuple[str, str, object]]()
        for node in self.graph.node:
            g.place, g.output_count, built = "".join(node.output[:1]), len(node.output), len(g.steps)
            try:
                reasons = self._unsupported(node) + [f"nothing gives its input {x!r}" for x in {*node.input} - defined]
                if not reasons and all(name in known for name in node.input if name):
                    results = self._outputs(g, folder, node, [known.get(name) for name in node.input])
                    for name, y in zip(node.output, results, strict=False):
                        if name:
                            known[name] = self._named(y, name)
            except OverBudget:
                raise
            except Exception as problem:  # a damaged model can break a rule in any way
                reasons = [str(problem) or type(problem).__name__]
            new = {x for step in g.steps[built:] for x in step.inputs if x.constant is not None} - weights
            stored.spend(sum(x.constant.nbytes for x in new), g.place)
            weights |= new
            defined.update(node.output)
            problems += [(node.op_type, g.place, reason) for reason in reasons]
        problems += [
            ("output", y.name, "nothing gives it") for y in self.graph.output if not y.name or y.name not in defined
        ]
        if problems:
            raise ConversionError(f"import {self.label}", problems)
        for name in (output.name for output in self.graph.output):
            if (x := known[name]).name != name or x.constant is not None:
                source = x if x.constant is None else g.constant(x.constant, name=f"{name}/constant")
                stored.spend(getattr(x.constant, "nbytes", 0), name)
                known[name] = self._named(g.op("Copy", source), name)
        return needed_steps(g.steps, [known[y.name] for y in self.graph.output])

    def _named(self, y: Symbol, name: str) -> Symbol:
        """A node's result under ONNX's name for it, unless it is an older tensor that was passed on."""
        if y.constant is not None:  # a copy, because exporters spell equal but separate weights as Identity
            return replace(y, name=name)
        if y.name not in self.names:
            y.name = name
        return y


def _at_sizes(inputs: Inputs, batch: int, *sides: int) -> dict[str, TensorType]:
    sizes: dict[str, int] = {}
    types = {}
    for name, (dims, dtype) in inputs.items():
        free = [sides[axis % 2] if axis else batch for axis in range(len(dims))]
        pairs = zip(dims, free, strict=True)
        shape = (k if n == "?" else sizes.setdefault(n, k) if isinstance(n, str) else int(n) for n, k in pairs)
        types[name] = TensorType(tuple(shape), dtype)
    return types


def _trials(importer: _Importer, inputs: Inputs) -> list[list[Step]]:
    """The conversions at those sizes at which the model is valid."""
    results, errors = [], []
    for trials in (_TRIALS, [(1, *sides) for _, *sides in _TRIALS]):
        for types in dict.fromkeys(tuple(_at_sizes(inputs, *trial).items()) for trial in trials):
            try:
                results.append(importer.convert(dict(types)))
            except OverBudget:
                raise
            except ConversionError as error:
                errors.append(error)
        if results:
            return results
    if any(isinstance(n, str) for dims, _ in inputs.values() for n in dims[1:]):
        errors[0].args = (f"{errors[0]}\n  if this comes from the sizes tried for its free dimensions, {_FIX_SIZES}",)
    raise errors[0]


def _open_shape(steps: Sequence[Step]) -> list[int] | None:
    """The one shape argument that gives a Reshape's result in every trial, if there is one."""
    shapes, shape = [(step.inputs[0].shape, step.outputs[0].shape) for step in steps], []
    for axis, size in enumerate(shapes[0][1]):
        fixed = all(y[axis : axis + 1] == (size,) for _, y in shapes)
        kept = all(x[axis : axis + 1] == y[axis : axis + 1] and 0 not in x for x, y in shapes)
        # A batch size is left open even if the model fixes it, for training on larger batches.
        shape.append(0 if kept and not (fixed and axis) else size if fixed else -1)
    return shape if shape.count(-1) <= 1 and len({len(y) for _, y in shapes}) == 1 else None


def _common_operator(steps: Sequence[Step | None]) -> OperatorDef | None:
    """The operator that stands for the same step of every trial, if there is one."""
    first, *others = present = [step for step in steps if step]
    if len(present) < len(steps):
        return None
    if all(step.kind == "Reshape" for step in present):
        if (shape := _open_shape(present)) is None:
            return None
        first, *others = (replace(step, arguments={"shape": shape}) for step in present)
    op = definition(first)
    pairs = ((x.constant, y.constant) for step in others for x, y in zip(first.inputs, step.inputs, strict=False))
    same = all(definition(step) == op for step in others) and all(x is y or np.array_equal(x, y) for x, y in pairs)
    return op if same else None


def from_onnx(model: Any, input_shapes: Mapping[str, Sequence[int | str]] | None = None) -> tuple[NetDef, NetDef]:
    """The init net and the predict net for an ONNX model, which is a `ModelProto`, bytes or a path.

    `input_shapes` overrides the shapes that the model states. A name in a shape stands for any size.
    """
    importer = _Importer(model)
    inputs = read_inputs(importer.graph, input_shapes or {}, importer.label)
    trials = _trials(importer, inputs)
    net = NetDef(name=str(importer.graph.name), external_input=inputs)
    net.external_output.extend(y.name for y in importer.graph.output)
    for steps in zip_longest(*trials):
        if (op := _common_operator(steps)) is None:
            step = next(filter(None, steps))
            problem = step.kind, step.outputs[0].name, f"it depends on the size of a free dimension; {_FIX_SIZES}"
            raise ConversionError(f"import {importer.label}", [problem])
        net.op.append(op)
    types = {
        name: TensorType(tuple(FREE if isinstance(n, str) else int(n) for n in dims), dtype)
        for name, (dims, dtype) in inputs.items()
    }
    weights = {x.name: x.constant for step in trials[0] for x in step.inputs if x.constant is not None}
    return assemble(net, weights, types)
