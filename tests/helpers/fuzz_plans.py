"""Whatever the cache holds, a model gives the bits that it gives without one.

A case runs a model, which fills the cache, and then one that differs in a single thing, or it damages the cache.
"""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

import minifw
from helpers import fuzz_models
from helpers.damaged_messages import damage_field, damaged_bytes
from helpers.damaged_operators import damage_argument, damage_elements, damage_shapes, damage_types, draw
from helpers.endless_loops import make, with_short_loops
from helpers.fuzz_operators import MAX_WORK
from helpers.programs.as_nets import as_net
from helpers.programs.statements import constants, random_floats, random_program
from helpers.whole_nets.checks import require_same_bits
from minifw.codegen import target
from minifw.io import translations
from minifw.ops.control.renaming import rename_blobs
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import declare_constants
from minifw.proto.nets import free_blobs, with_nested, written_blobs
from minifw.runtime import bound
from minifw.runtime.shared_plans import SharedPlans
from minifw.system import cores
from minifw.tensor_types import type_of
from minifw.workspace import Int8Tensor, Predictor
from minifw.workspace.model import Model

CUT = make("Replicated", [], [])
"""It does nothing, and ends a segment."""
CHILD_SECONDS = 20


@dataclass
class Served:
    """A model, with all that bears on its plans."""

    net: NetDef
    arrays: dict
    weights: set
    declared: bool = False
    """The net declares its weights, so that planning may use the small ones."""
    scales: dict = field(default_factory=dict)
    """Of the inputs that are Int8 blobs."""
    layouts: dict = field(default_factory=dict)
    """For the inputs that an earlier segment passes on, a seed for the order of their axes in memory."""
    precision: str | None = None
    threads: int = 1
    processor: target.Target = field(default_factory=target.current)

    def __call__(self):
        net = deepcopy(self.net)
        for op in with_nested(net.op):
            op.device_option.random_seed = 1
        arrays = dict(self.arrays)
        for name in sorted(self.layouts.keys() - self.scales.keys()):
            order = Random(self.layouts[name]).sample(range(arrays[name].ndim), arrays[name].ndim)
            arrays[f"{name}/stored"] = arrays[name].transpose(np.argsort(order)).copy()
            net.op.insert(0, CUT)
            net.op.insert(0, make("Transpose", f"{name}/stored", name, axes=order))
        needed = [name for name in free_blobs(net.op) if name in arrays]
        weights = {name: np.array(arrays[name]) for name in needed if name in self.weights - self.scales.keys()}
        if self.declared:
            declare_constants(net, {name: type_of(x) for name, x in weights.items()})
        inputs = {name: np.asarray(arrays[name]) for name in needed if name not in weights}
        for name in self.scales.keys() & inputs.keys():
            inputs[name] = Int8Tensor(inputs[name], self.scales[name], 120)
        with target.using(self.processor), mock.patch.object(cores, "available_processors", return_value=self.threads):
            model = Model(NetDef(), net, inputs, arrays=weights)
            return Predictor.of(model, precision=self.precision, threads=self.threads).run(inputs)


def _served(rng, net, arrays):
    weights = {name for name in arrays if rng.random() < 0.5}
    layouts = {name: rng.random() for name, x in arrays.items() if x.ndim > 1 and rng.random() < 0.2}
    return Served(net, arrays, weights, declared=rng.random() < 0.5, layouts=layouts)


def _one_operator(rng):
    op, arrays = draw(rng, rng.choice(fuzz_models.SERVABLE), damaged=False)
    served = _served(rng, NetDef(op=[op], external_output=op.output), arrays)
    if REGISTRY[op.type].traits.int8_inputs:
        served.scales = {name: 0.05 for name, x in arrays.items() if x.dtype in ("u1", "i4")}
    return served


def _whole_net(rng):
    return _served(rng, *fuzz_models.random_net(rng))


def _program(rng):
    return _served(rng, as_net(rng, random_program(rng), leaks=False), random_floats(rng, "f4") | constants("f4"))


# One change


def _argument(rng, model):
    if ops := [op for op in with_nested(model.net.op) if REGISTRY[op.type].schema.arguments]:
        damage_argument(rng, rng.choice(ops))


def _elements(rng, model):
    """Of a weight, an input or a setting. Reversing them keeps most indices and shapes valid."""
    name = rng.choice(list(model.arrays))
    x = model.arrays[name]
    model.arrays[name] = np.asarray(x.ravel()[::-1].reshape(x.shape) if x.size > 1 or x.dtype.kind in "bO" else x + 1)
    if rng.random() < 0.3:
        damage_elements(rng, model.arrays)


def _layout(rng, model):
    model.layouts = {name: rng.random() for name in model.layouts}


def _wiring(rng, model):
    op = rng.choice(model.net.op)
    if op.input:
        op.input[rng.randrange(len(op.input))] = rng.choice(op.input)


def _order(rng, model):
    """Two inputs of an operator change places. They have one type."""
    op = rng.choice(model.net.op)
    types = [type_of(model.arrays[name]) if name in model.arrays else None for name in op.input]
    if pairs := [(i, k) for i, k in combinations(range(len(types)), 2) if types[i] == types[k]]:
        i, k = rng.choice(pairs)
        op.input[i], op.input[k] = op.input[k], op.input[i]


def _outputs(rng, model):
    names = written_blobs(model.net.op)
    model.net.external_output[:] = rng.sample(names, rng.randint(1, min(3, len(names))))


def _scale(rng, model):
    for name in rng.sample(sorted(model.scales), bool(model.scales)):
        model.scales[name] *= 2


def _processor(rng, model):
    choices = [target.named(name, checked) for name in ("host", "avx2", "sse4") for checked in (False, True)]
    model.processor = rng.choice([*filter(target.runs_here, choices)])


CHANGES = {
    "nothing": lambda rng, model: None,
    "an argument": _argument,
    "some elements": _elements,
    "a shape": lambda rng, model: damage_shapes(rng, model.arrays),
    "a type": lambda rng, model: model.scales or damage_types(rng, model.arrays),
    "a layout": _layout,
    "the wiring": _wiring,
    "the order of inputs": _order,
    "the outputs": _outputs,
    "a scale": _scale,
    "the weights' roles": lambda rng, model: model.weights.symmetric_difference_update([rng.choice([*model.arrays])]),
    "the engine": lambda rng, model: setattr(rng.choice(model.net.op), "engine", rng.choice(["NUMPY", "DIRECT"])),
    "the precision": lambda rng, model: setattr(model, "precision", "bfloat16"),
    "the threads": lambda rng, model: setattr(model, "threads", 2),
    "the target": _processor,
}


def _changed(rng, model):
    """What was changed, and the new model."""
    shares = {
        "an argument": 4,
        "some elements": 4,
        "a scale": 5 * bool(model.scales),
        "a layout": 4 * bool(model.layouts),
    }
    [what] = rng.choices([*CHANGES], [shares.get(kind, 1) for kind in CHANGES]) if model.arrays else ["an argument"]
    other = replace(model, net=deepcopy(model.net), arrays={**model.arrays})
    other.weights = {*model.weights}
    other.scales = {**model.scales}
    CHANGES[what](rng, other)
    return what, other


def _one_after_the_other(first, second):
    """One model of both, whose equal segments share their plans within a `Predictor`."""
    net = deepcopy(second.net)
    rename_blobs(net, "second/{}".format)
    both = NetDef(op=[*first.net.op, CUT, *net.op], external_output=[*first.net.external_output, *net.external_output])
    arrays = first.arrays | {f"second/{name}": x for name, x in second.arrays.items()}
    scales = first.scales | {f"second/{name}": scale for name, scale in second.scales.items()}
    layouts = first.layouts | {f"second/{name}": seed for name, seed in second.layouts.items()}
    weights = first.weights | {f"second/{name}" for name in second.weights}
    return replace(second, net=both, arrays=arrays, scales=scales, layouts=layouts, weights=weights)


# Running


def _outcome(run):
    """The outputs, or None for a refusal, and the number of plans that were made. Other fuzzers judge refusals."""

    def make_plan(graph, *rest, original=bound.make_plan):
        if sum(node.work for node in graph.nodes) > MAX_WORK:
            raise RuntimeError("it is too large to run")
        return original(graph, *rest)

    with mock.patch.object(bound, "make_plan", side_effect=make_plan) as planning:
        try:
            return with_short_loops(run), planning.call_count
        except (RuntimeError, ValueError):
            return None, planning.call_count


@contextmanager
def _without_cache():
    with (
        mock.patch.object(SharedPlans, "get", lambda plans, sizes, make: make()),
        mock.patch.object(translations, "is_path", return_value=False),
    ):
        yield


def _fresh_outcome(run):
    with _without_cache():
        return _outcome(run)


def _compare(what, cached, fresh):
    (got, plans), (expected, fresh_plans) = cached, fresh
    assert (got is None) == (expected is None), f"after a change of {what}, only one way refuses it"
    for i, (y, wanted) in enumerate(zip(got or (), expected or (), strict=True)):
        require_same_bits(f"after a change of {what}", f"output {i}", y, wanted)
    yield "refused" if got is None else f"agreed after a change of {what}"
    if got is not None:
        yield "  ran on kernels"
    if got is not None and plans < fresh_plans:
        yield "  took a plan from the cache"


def _variants(make_model, rng):
    what, other = _changed(rng, model := make_model(rng))
    if rng.random() < 0.3:
        other = _one_after_the_other(model, other)
    else:
        _outcome(model)
    fresh = _fresh_outcome(other)
    yield from _compare(what, _outcome(other), fresh)


def _run_file(path, feeds):
    loaded = minifw.load(path)
    return loaded.run([feeds.get(name, 0.0) for name in loaded.inputs])


def _onnx_file(rng):
    """The model, a function that loads and runs its file, and the paths of its files."""
    model, feeds = rng.choice(list(fuzz_models.ONNX.values()))(rng)
    if rng.random() < 0.5:
        paths = fuzz_models.saved_with_weights_apart(model)
    else:
        (paths := [Path("model.onnx")])[0].write_bytes(model.SerializeToString())
    return model, partial(_run_file, paths[0], feeds), paths


def onnx_files(rng):
    """A file changes in place, and keeps its time."""
    model, run, paths = _onnx_file(rng)
    _outcome(run)
    status = (path := paths[-1] if rng.random() < 0.6 else paths[0]).stat()
    what = "nothing" if rng.random() < 0.2 else "the model's file" if path == paths[0] else "the weights' file"
    if what == "the model's file":
        damage_field(rng, model)
        path.write_bytes(model.SerializePartialToString())
    elif what == "the weights' file":
        path.write_bytes(damaged_bytes(rng, path.read_bytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    fresh = _fresh_outcome(run)
    yield from _compare(what, _outcome(run), fresh)


def _in_a_later_process(function, run):
    """A child knows none of the code that its siblings have loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.alarm, [CHILD_SECONDS]) as pool:
        return pool.submit(function, run).result()


def _damage_entry(rng, path, other):
    content, others = path.read_bytes(), other.read_bytes()
    way = rng.choice(["truncated", "changed", "swapped", "emptied", "deleted", "a folder", "a pipe", "a link"])
    path.unlink()
    if way == "swapped":
        path.write_bytes(others)
        other.write_bytes(content)
    elif way in ("truncated", "emptied", "changed"):
        shorter = content[: rng.randrange(len(content) + 1) if way == "truncated" else 0]
        path.write_bytes(damaged_bytes(rng, content) if way == "changed" else shorter)
    elif way != "deleted":
        {"a folder": os.mkdir, "a pipe": os.mkfifo, "a link": partial(os.symlink, path.name)}[way](path)


def _damaged_cache(make_run, rng):
    run = make_run(rng)
    shutil.rmtree(cache := Path("own cache").absolute(), ignore_errors=True)
    with mock.patch.dict(os.environ, MINIFW_CACHE=str(cache)):
        first = _in_a_later_process(_outcome, run)
        count = rng.choice([0, 1, 1, 2, 5])
        for _ in range(count):
            shelves = [sorted(filter(Path.is_file, cache.glob(f"{shelf}/*"))) for shelf in ("plans", "kernels")]
            if entries := rng.choice(shelves):
                _damage_entry(rng, rng.choice(entries), rng.choice(entries))
        yield from _compare("the cache" if count else "process", _in_a_later_process(_outcome, run), first)


TOPICS = {
    **{f"operator_{i}": partial(_variants, _one_operator) for i in range(16)},
    **{f"net_{i}": partial(_variants, _whole_net) for i in range(3)},
    "program": partial(_variants, _program),
    "damaged_cache": partial(_damaged_cache, _whole_net),
    "onnx_files": onnx_files,
    "onnx_damaged_cache": partial(_damaged_cache, lambda rng: _onnx_file(rng)[1]),
}
"""The quick ones take more turns."""


def check(topic, rng, compiled):
    """Every case is compiled. All but those that damage it use one cache, in the current folder."""
    import minifw.backends.cpu.compiling  # noqa: F401, once for all children

    with mock.patch.dict(os.environ, MINIFW_CACHE=os.path.abspath("cache")), np.errstate(all="ignore"):
        yield from TOPICS[topic](rng)
