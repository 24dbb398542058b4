"""A program as an ONNX model, with If, Loop, Scan and functions."""

from onnx import TensorProto, helper, numpy_helper

from helpers.programs.statements import SHAPE, VARIABLES, constants, written
from helpers.programs.writing import NUMBER, Writer

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
SPELLINGS = {"LT": "Less", "Negative": "Neg", "Copy": "Identity"}
PARAMETERS = ["weight", "bias", *constants("f4")]


class _GraphWriter(Writer):
    def __init__(self, rng, dtype):
        super().__init__(rng)
        self.element = helper.np_dtype_to_tensor_dtype(dtype)
        self.functions = []

    def line(self, kind, inputs, outputs, **attributes):
        return helper.make_node(SPELLINGS.get(kind, kind), list(inputs), list(outputs), **attributes)

    def port(self, key, name):
        element = {NUMBER: TensorProto.INT64, "going": TensorProto.BOOL}.get(key)
        return helper.make_tensor_value_info(name, element or self.element, () if element else SHAPE)

    def graph(self, inputs, outputs):
        """Of the nodes so far. Its ports are pairs of a key and a name."""
        results = [(key, self.add("Copy", name)) for key, name in outputs]
        ports = ([self.port(*pair) for pair in pairs] for pairs in (inputs, results))
        return helper.make_graph(self.lines, self.fresh(), *ports)

    def axis(self, number):
        return self.add("Constant", value_ints=[number])

    def assign(self, statement, names):
        target, kind, sources = statement
        inputs = [names[x] for x in sources]
        if kind == "FC":
            return {target: self.add("Add", self.add("MatMul", *inputs, self.add("Transpose", "weight")), "bias")}
        return {target: self.add(kind, *inputs)}

    def branch(self, statement, names):
        results = self.fresh_names(written([statement]) or VARIABLES[:1])
        graphs = {}
        for attribute, block in zip(["then_branch", "else_branch"], statement[1:], strict=True):
            with self.apart():
                after = self.block(block, names)
                graphs[attribute] = self.graph([], [(key, after[key]) for key in results])
        self.lines.append(self.line("If", [self.truth(statement.condition, names)], results.values(), **graphs))
        return results

    def repeat(self, loop, names):
        carried = written(loop.body) or VARIABLES[:1]
        own = self.fresh_names([NUMBER, "going", *carried])
        count = f"count{loop.count}"
        is_counted = not loop.count or self.chance(0.7)
        with self.apart():
            after = self.block(loop.body, names | own)
            after["going"] = self.truth(loop.again, after)
            if not is_counted:
                has_more = self.add("LT", self.add("Add", own[NUMBER], "count1"), count)
                after["going"] = self.add("And", after["going"], has_more)
            body = self.graph(own.items(), [(key, after[key]) for key in ["going", *carried, loop.summed] if key])
        has_condition = loop.entry or loop.again or not is_counted or self.chance(0.5)
        inputs = [count if is_counted else "", self.truth(loop.entry, names) if has_condition else ""]
        results = self.fresh_names([*carried, *["rows"] * bool(loop.summed)])
        self.lines.append(self.line("Loop", inputs + [names[key] for key in carried], results.values(), body=body))
        if loop.summed:
            results[loop.summed] = self.add("ReduceSum", results.pop("rows"), self.axis(0), keepdims=0)
        return results

    def scope(self, statement, names):
        inner = self.fresh_names(names)
        results = self.fresh_names(written([statement]) or [statement.local])
        with self.apart() as nodes:
            after = self.block(statement.body, inner) | {statement.local: inner[statement.local]}
            leaving = [self.add("Copy", after[key]) for key in results]
        name = self.fresh()
        self.functions.append(
            helper.make_function("local", name, [*inner.values(), *PARAMETERS], leaving, nodes, OPSETS)
        )
        self.lines.append(self.line(name, [*names.values(), *PARAMETERS], results.values(), domain="local"))
        return results

    def recur(self, statement, names):
        state, row, sequence, step = statement
        own = self.fresh_names([state, row])
        with self.apart():
            new = self.add("Tanh", self.block(step, names | own)[state])
            body = self.graph(own.items(), [(state, new), (row, new)])
        read_axis, written_axis = (self.rng.randrange(-4, 4) for _ in range(2))
        backwards = self.rng.randrange(2)
        parts = [self.add("Unsqueeze", names[key], self.axis(read_axis)) for key in sequence[:: -1 if backwards else 1]]
        attributes = {"num_scan_inputs": 1, "scan_input_axes": [read_axis], "scan_input_directions": [backwards]}
        attributes |= {"scan_output_axes": [written_axis], "scan_output_directions": [self.rng.randrange(2)]}
        inputs = [names[state], self.add("Concat", *parts, axis=read_axis)]
        self.lines.append(
            self.line("Scan", inputs, [last := self.fresh(), every := self.fresh()], body=body, **attributes)
        )
        return {state: last, row: self.add("ReduceSum", every, self.axis(written_axis), keepdims=0)}


def as_onnx(rng, program, floats):
    """From `a_in` to `a_out`, and so on. Each of the other arrays is an input or an initializer."""
    dtype = floats["bias"].dtype
    writer = _GraphWriter(rng, dtype)
    after = writer.block(program, {key: f"{key}_in" for key in VARIABLES})
    nodes = writer.lines + [writer.line("Copy", [after[key]], [f"{key}_out"]) for key in VARIABLES]
    arrays = floats | constants(dtype)
    stored = [numpy_helper.from_array(arrays.pop(name), name) for name in PARAMETERS if rng.random() < 0.6]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    graph = helper.make_graph(nodes, "program", inputs, [writer.port(key, f"{key}_out") for key in VARIABLES], stored)
    return helper.make_model(graph, functions=writer.functions, opset_imports=OPSETS, ir_version=10)
