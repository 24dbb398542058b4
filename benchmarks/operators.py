"""Every operator and gradient at a small and a large size beside PyTorch, the worst first.

A minifw time is RunNet, and FetchBlob where that undoes a private layout. Arguments choose among the operators.
"""

import sys
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from operator_cases import cases
from timing import best_modes, check_close, race

from minifw import core, workspace
from minifw.ops.schema import REGISTRY
from minifw.system.threads import get_num_threads

QUICK = {"seconds": 0.02, "rounds": 3}


def timed(ws, ops, outputs):
    net = core.Net("case")
    net.Proto().op.extend(ops)
    net.AddExternalOutput(*outputs)
    (running := ws.create_net(net, overwrite=True)).run()
    private = [name for name in outputs if ws.blobs[name].value.form.strides]
    return lambda: (running.run(), *map(ws.fetch, private))


def measure(case):
    """The types of the operators that ran, and their times, for the case and then for its gradient."""
    ws, inputs = workspace.Workspace(), [f"x{i}" for i in range(len(case.inputs))]
    slots = [""] * case.outputs if isinstance(case.outputs, int) else case.outputs
    outputs = [f"y{i}" if slot == "" else inputs[slot] for i, slot in enumerate(slots)]
    for name, array in zip(inputs, case.inputs, strict=True):
        ws.feed(name, array)
    op, tensors = (
        core.CreateOperator(case.kind, inputs, outputs, **case.arguments),
        [torch.tensor(x) for x in case.inputs],
    )
    main, tolerance = outputs[case.kind == "SoftmaxWithLoss"], 1e-2 if case.note == "float16" else 1e-4
    ours = timed(ws, [op], outputs if case.kind == "Split" else [main])
    peers = {"PyTorch": case.peer} | ({"PyTorch: oneDNN": case.on_onednn} if case.on_onednn else {})
    forward = {mode: partial(peer, *tensors) for mode, peer in peers.items()}
    for run in forward.values() if case.compared else ():
        check_close(case.kind, ws.fetch(main), run(), tolerance)
    yield [case.kind], best_modes(race({"minifw": ours, **forward}, **QUICK))

    ops, gradients = [], []
    with suppress(RuntimeError):  # it has no gradient
        ops, gradients = core.GradientRegistry.GetGradientForOp(
            op, [f"{y}_grad" if y == main else None for y in outputs]
        )
    if not ops or not (y := case.peer(*(x.requires_grad_(x.is_floating_point()) for x in tensors))).requires_grad:
        return
    ws.run(op)
    for name in outputs:
        ws.feed(name, ws.fetch(name))
    ws.feed(f"{main}_grad", (dy := torch.randn_like(y)).numpy())
    wanted = {name: x for name, x in zip(gradients, tensors, strict=True) if isinstance(name, str)}
    ours = timed(ws, ops, wanted)

    def theirs(y):
        # A gradient that PyTorch leaves as a view of dy is written out, as ours is.
        found = torch.autograd.grad(y, list(wanted.values()), dy, retain_graph=True)
        return [
            dx.clone(memory_format=torch.contiguous_format)
            if dx.untyped_storage().data_ptr() == dy.data_ptr() or 0 in dx.stride()
            else dx
            for dx in found
        ]

    backward = {mode: partial(theirs, run()) for mode, run in forward.items()}
    for run in backward.values() if case.compared else ():
        for name, expected in zip(wanted, run(), strict=True):
            check_close(f"{case.kind}'s {name}", ws.fetch(name), expected, 10 * tolerance)
    yield [op.type for op in ops], best_modes(race({"minifw": ours, **backward}, **QUICK))


def chain(large):
    x = np.random.default_rng(0).standard_normal((16, 64, 56, 56) if large else (2, 8, 8, 8), "f")
    ws, net, tensor = workspace.Workspace(), core.Net("chain"), torch.tensor(x)
    ws.feed("x", x)
    net.Mul([net.Sigmoid(net.Scale("x", scale=2.0)), "x"]).Relu([], "y")
    contenders = {
        "minifw": timed(ws, net.Proto().op, ["y"]),
        "PyTorch": lambda: (tensor * 2).sigmoid_().mul_(tensor).relu_(),
    }
    check_close("chain", ws.fetch("y"), contenders["PyTorch"]())
    return race(contenders, **QUICK)


def report(chosen=()):
    torch.set_num_threads(get_num_threads())
    rows, seen = {"Scale, Sigmoid, Mul, Relu": {large: chain(large) for large in (False, True)}}, set()
    for large in (False, True):
        for case in filter(lambda case: not chosen or case.kind in chosen, cases(large)):
            for part, (kinds, times) in zip(("", "gradient"), measure(case), strict=False):
                seen.update(kinds)
                rows.setdefault(", ".join(filter(None, [case.kind, case.note, part])), {})[large] = times

    def ratio(times):
        return times["minifw"] / times["PyTorch"]

    yield "| Operator | Large: minifw (ms) | PyTorch (ms) | Ratio | Small: minifw (us) | PyTorch (us) |"
    yield "|---|---|---|---|---|---|"
    for name, sizes in sorted(rows.items(), key=lambda row: -ratio(row[1][True])):
        big, small = (
            [f"{t * scale:.3g}" for t in sizes.get(k, {1: np.nan, 2: np.nan}).values()]
            for k, scale in ((True, 1e3), (False, 1e6))
        )
        yield f"| {name} | {' | '.join(big)} | {ratio(sizes[True]):.2f} | {' | '.join(small)} |".replace("nan", "")
    if not chosen:
        yield f"\nNot timed: {', '.join(sorted(REGISTRY.keys() - seen))}"


if __name__ == "__main__":
    print("\n".join(report(sys.argv[1:])))
