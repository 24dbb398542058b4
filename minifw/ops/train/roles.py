"""Finding which of a net's blobs are its parameters and its state, and so what a checkpoint of it must hold."""

from collections.abc import Sequence

from minifw.ops.random_streams import Roles
from minifw.ops.schema import Operator
from minifw.ops.train.counters import AtomicIter, Iter


def roles_of(ops: Sequence[Operator]) -> Roles:
    inputs = set[str]()
    outputs = set[str]()
    weights = set[str]()
    counters = set[str]()
    unread = set[str]()
    for op in filter(lambda op: op.n_outputs, ops):
        reads = op.definition.input
        writes = op.definition.output
        inputs.update(name for name in reads if name not in outputs)
        outputs.update(writes)
        weight_ports = op.traits.weights.split()
        ports = zip(reads, op.input_ports, strict=True)
        weights.update(name for name, port in ports if port in weight_ports and name not in writes)
        if isinstance(op, Iter | AtomicIter):
            counters.update(writes)
        unread.difference_update(reads)
        if not op.traits.random:
            unread.update(writes)
    weights &= inputs
    updated = inputs & unread  # a batch that is changed in place is read again, and an optimizer's result is not
    trained = weights & outputs
    parameters = trained or updated or weights
    state = parameters | updated | (counters & inputs)
    streams = {op.definition.output[0] for op in ops if op.draws}
    return Roles(*map(frozenset, (inputs, outputs, parameters, state, streams)))
