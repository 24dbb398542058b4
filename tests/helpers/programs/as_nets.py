"""A program as a net. Each statement takes one of its spellings: If or Branch, While or Loop, in place or not."""

from helpers.programs.statements import VARIABLES, written
from helpers.programs.writing import NUMBER, Writer
from minifw import core
from minifw.modeling.recurrent import recurrent_net
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.nets import free_blobs


def _read(*lists):
    return list(dict.fromkeys(name for ops in lists for name in free_blobs(ops)))


class _NetWriter(Writer):
    line = staticmethod(core.CreateOperator)
    own = ()
    """Blobs that may be overwritten, because no gradient outside the innermost operator reads them."""

    def __init__(self, rng, leaks):
        super().__init__(rng)
        self._leaks = leaks

    def scoped(self, ops, inputs, inner, outputs):
        """A Do, in which `ops` know the inputs and the outputs by the names in `inner`."""
        bindings = {"inner_blobs": inner, "outer_blobs_idx": range(len(inner))}
        scope = self.add("CreateScope")
        self.emit("Do", [*inputs, scope], [*outputs, scope], net=NetDef(op=ops), **bindings)

    def shared_net(self, ops, shared):
        """For an If or a While. As `brew` builds it, a Do keeps all else that it writes local."""
        if not ops or (self._leaks and self.chance(0.5)):
            return NetDef(op=ops)
        read = [name for name in _read(ops) if name not in shared]
        with self.apart() as enclosed:
            self.scoped(ops, [*read, *shared], [*read, *shared], shared)
        return NetDef(op=enclosed)

    def emit(self, kind, inputs, outputs, **arguments):
        self.lines.append(core.CreateOperator(kind, list(inputs), list(outputs), **arguments))

    def copies(self, keys, names):
        return {key: self.add("Copy", names[key]) for key in keys}

    def within(self, statements, names, own):
        """The names after a block that may overwrite some blobs."""
        outer, self.own = self.own, list(own) if self.chance(0.7) else []
        after = self.block(statements, names)
        self.own = outer
        return after

    def move(self, sources, targets):
        for key, target in targets.items():
            if sources[key] != target:
                self.emit("Copy", [sources[key]], [target])

    def assign(self, statement, names):
        target, kind, sources = statement
        inputs = [names[x] for x in sources]
        if kind == "FC":
            return {target: self.add(kind, *inputs, "weight", "bias", axis=2)}
        in_place = names[target] in self.own and (kind != "Copy" or names[target] not in inputs)
        self.emit(kind, inputs, [y := names[target] if in_place else self.fresh()])
        return {target: y}

    def branch(self, statement, names):
        condition = self.truth(statement.condition, names)
        changed = written([statement])
        return (self._if if self.chance(0.6) else self._branch)(condition, statement[1:], changed, names)

    def _if(self, condition, blocks, changed, names):
        shared = self.copies(changed, names)
        nets = {}
        for key, block in zip(["then_net", "else_net"], blocks, strict=True):
            with self.apart() as ops:
                self.move(self.within(block, names | shared, shared.values()), shared)
            if ops or key == "then_net" or self.chance(0.5):
                nets[key] = self.shared_net(ops, shared.values())
        inputs = dict.fromkeys([*shared.values(), *_read(*(net.op for net in nets.values()))])
        self.emit("If", [condition, *inputs], shared.values(), **nets)
        return shared

    def _branch(self, condition, blocks, changed, names):
        nets = []
        for block in blocks:
            with self.apart() as ops:
                after = self.within(block, names, [names[key] for key in changed])
            nets.append(NetDef(op=ops, external_output=[after[key] for key in changed]))
        inputs = list(dict.fromkeys([*(names[key] for key in changed), *_read(*(net.op for net in nets))]))
        for net in nets:
            net.external_input.extend(inputs)
        results = self.fresh_names(changed)
        self.emit("Branch", [condition, *inputs], results.values(), then_net=nets[0], else_net=nets[1])
        return results

    def repeat(self, loop, names):
        return (self._while if self.chance(0.6) else self._loop)(loop, self.truth(loop.entry, names), names)

    def _while(self, loop, entry, names):
        shared = self.copies(written([loop]), names) | {NUMBER: self.add("Copy", "count0")}
        shared["going"] = self.add("Copy", entry)
        if loop.summed:
            shared["total"] = self.add("ConstantFill", names[loop.summed], value=0.0)
        with self.apart() as test:
            condition = self.add("And", shared["going"], self.add("LT", shared[NUMBER], f"count{loop.count}"))
        with self.apart() as body:
            after = self.within(loop.body, names | shared, shared.values())
            after["going"] = self.truth(loop.again, after)
            after[NUMBER] = self.add("Add", shared[NUMBER], "count1")
            if loop.summed:
                after["total"] = self.add("Add", shared["total"], after[loop.summed])
            self.move(after, shared)
        if self.chance(0.5):
            self.emit("Copy", ["no"], [condition])
            nets = {"loop_net": self.shared_net(body, shared.values()), "cond_net": self.shared_net(test, [condition])}
        else:
            self.lines += test
            nets = {"loop_net": self.shared_net(body + test, [condition, *shared.values()])}
        inputs = dict.fromkeys([*shared.values(), *_read(body, test)])
        self.emit("While", [condition, *inputs], [condition, *shared.values()], **nets)
        results = {key: shared[key] for key in written([loop])}
        return results | ({loop.summed: shared["total"]} if loop.summed else {})

    def _loop(self, loop, entry, names):
        carried = written(loop.body)
        own = self.fresh_names([NUMBER, "going", *carried])
        with self.apart() as ops:
            after = self.within(loop.body, names | own, own.values())
            outputs = [self.truth(loop.again, after), *(after[key] for key in [*carried, loop.summed] if key)]
        body = NetDef(op=ops, external_output=outputs)
        made = {y for op in ops for y in op.output}
        read = [
            x for x in dict.fromkeys([*_read(ops), *(y for y in outputs if y not in made)]) if x not in own.values()
        ]
        body.external_input.extend([*own.values(), *read])
        results = self.fresh_names([*carried, *["rows"] * bool(loop.summed)])
        inputs = [f"count{loop.count}", entry, *(names[key] for key in carried), *read]
        self.emit("Loop", inputs, results.values(), body=body, carried=len(carried))
        if loop.summed:
            results[loop.summed] = self.add("ReduceSum", results.pop("rows"), axes=[0], keepdims=0)
        return results

    def scope(self, statement, names):
        """The net within has its own names for the variables."""
        inner = self.fresh_names(names)
        results = self.fresh_names(changed := written([statement]))
        with self.apart() as ops:
            after = self.within(statement.body, inner, [])
            leaving = [self.add("Copy", after[key]) for key in changed]
        outer = {blob: names[key] for key, blob in inner.items()}
        read = _read(ops)
        self.scoped(ops, [outer.get(x, x) for x in read], read + leaving, results.values())
        return results

    def recur(self, statement, names):
        state, row, sequence, step = statement
        self.emit("Concat", [names[key] for key in sequence], [rows := self.fresh(), self.fresh()], axis=0)
        own = self.fresh_names([state, row])
        with self.apart() as ops:
            new = self.add("Tanh", self.within(step, names | own, [])[state])
        net = core.Net("layer")
        links = [(own[row], rows)], [(own[state], self.add("Copy", names[state]))], {own[state]: new}
        every, last = recurrent_net(net, core.Net(NetDef(name="step", op=ops)), *links, scope=self.fresh())
        self.lines += net.Proto().op
        return {state: str(last), row: self.add("ReduceSum", str(every), axes=[0])}


def as_net(rng, program, leaks=True):
    """From `a_in` to `a_out`, and so on. If it `leaks`, a branch or a loop may make new blobs, which ONNX cannot."""
    writer = _NetWriter(rng, leaks)
    outputs = {key: f"{key}_out" for key in VARIABLES}
    writer.move(writer.block(program, {key: f"{key}_in" for key in VARIABLES}), outputs)
    return NetDef(name="program", op=writer.lines, external_input=_read(writer.lines), external_output=outputs.values())
