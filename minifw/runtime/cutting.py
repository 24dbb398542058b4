"""Cutting a net into segments.

A *setting* is a tensor whose elements a shape rule reads, such as Reshape's shape. If it follows from shapes and
constants, the operators that lead to it are evaluated as a plan is made. If it follows from data, a new segment starts.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from minifw import tuning
from minifw.ops.control.by_name import expanded_net
from minifw.ops.errors import OperatorError
from minifw.ops.missing import listed_missing
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import declared_constants
from minifw.proto.nets import free_blobs
from minifw.runtime.graph import Call
from minifw.runtime.key_caches import around_attentions, find_attentions, first_layer, with_late_aliases
from minifw.runtime.repeats import find_repeats
from minifw.runtime.resolutions import find_coarser_stages
from minifw.runtime.row_work import find_row_work, mark_counted
from minifw.runtime.segment import Part, Segment
from minifw.tensor_types import TensorType

MAX_SMALL_CONSTANT = 64
"""The most elements of a declared weight that may take part in arithmetic on shapes."""


def _find_settings(calls: Sequence[Call], constants: Mapping[str, TensorType]) -> set[int]:
    """Mark the calls that are evaluated. Returns the positions of those that wait for a setting from data."""
    known = {name for name, x in constants.items() if x.size <= MAX_SMALL_CONSTANT}
    computed: set[str] = set()  # since the last cut, with elements that no plan knows
    derivable = set()
    cuts = set()
    for i, call in enumerate(calls):
        traits = call.op.traits
        settings = call.shape_inputs
        if traits.runs_alone or computed.intersection(settings):
            cuts.add(i)
            computed.clear()
        known.update(settings)
        if call.is_pure and known.issuperset(call.inputs):
            derivable.add(call)
        for name, port in zip(call.outputs, call.op.output_ports, strict=True):
            if call in derivable or port in traits.constant_outputs.split():
                known.add(name)
                computed.discard(name)
            else:
                known.discard(name)
                if not traits.runs_alone:
                    computed.add(name)
    wanted: set[str] = set()
    for call in reversed(calls):
        from_shapes = call.op.traits.constant_outputs.split()  # which need no elements, of a weight that is trained
        ports = zip(call.outputs, call.op.output_ports, strict=True)
        call.is_evaluated = call in derivable and any(y in wanted and port not in from_shapes for y, port in ports)
        wanted.difference_update(call.outputs)
        wanted.update(call.described)
    return cuts


def _ids_of_gathered_bags(calls: Sequence[Call]) -> Iterator[str]:
    """The indices of each Gather whose rows are reduced by lengths or by segments."""
    reduced = set()
    for call in reversed(calls):
        ports = call.op.input_ports
        if (call.op.traits.ragged or "segment_ids" in ports) and "X" in ports[:1] and "indices" not in ports:
            reduced.add(call.inputs[0])
        elif call.definition.type == "Gather" and call.outputs[0] in reduced:
            yield call.inputs[1]


def _find_ragged(calls: Sequence[Call]) -> set[int]:
    """Mark the calls that see a changing number of ids. Returns the cuts that keep them out of the others' plans.

    They are the ragged operators, those that read or write the ids of a lookup, and then the updates of tables.
    """
    ragged = [call for call in calls if call.op.traits.ragged]
    per_id = {name for call in ragged if "indices" in call.op.input_ports for name in call.per_id}
    per_id.update(_ids_of_gathered_bags(calls))
    cuts: set[int] = set()
    for i, call in enumerate(calls if ragged or per_id else ()):
        traits = call.op.traits
        if traits.ragged or call.updated_tables or not per_id.isdisjoint((*call.inputs, *call.outputs)):
            has_settings = call.described or call.tensors_or_shapes or traits.constant_outputs
            call.sees_ids = True
            call.is_ragged = not (has_settings or traits.runs_alone or traits.random)
            cuts.update((i, i + 1))
    return cuts


def _blocks(calls: Sequence[Call], constants: Mapping[str, TensorType]) -> Iterator[range]:
    """The repeated blocks that are worth a plan of their own. Layers on images gain more from a joint one."""
    ops = [call.definition for call in calls]
    for repeat in find_repeats(ops, tuning.LEAST_BLOCK_OPERATORS) if constants else ():
        first = slice(repeat.start, repeat.start + repeat.length)
        weight_bytes = sum(constants[name].nbytes for name in free_blobs(ops[first]) if name in constants)
        if weight_bytes >= tuning.LEAST_BLOCK_BYTES and not any(call.hints.image_layout for call in calls[first]):
            yield from (range(start, start + repeat.length) for start in repeat.starts)


def _runs(calls: Sequence[Call], cuts: Collection[int]) -> Iterator[list[Call] | Call]:
    """Runs of plannable calls, and between them the calls that run alone."""
    run: list[Call] = []
    for i, call in enumerate(calls):
        if run and i in cuts:
            yield run
            run = []
        if call.op.traits.runs_alone:
            yield call
        else:
            run.append(call)
    if run:
        yield run


def cut_into_segments(
    net: NetDef,
    one_off: bool = False,
    at_repeats: bool = False,
    counted: Collection[str] = (),
    changing: Collection[str] = (),
) -> list[Part]:
    """A net's operators, checked, for any workspace. Those that do not exist are all reported at once.

    `at_repeats` makes a segment of each repeated block, for a caller that lets equal segments share their plans.
    `counted` are the inputs whose sizes may depend on data. `changing` are those that differ in every run, so that
    nothing is kept that was prepared from them.
    """
    net = expanded_net(net)
    if len(unknown := sorted({op.type for op in net.op} - REGISTRY.keys())) > 1:
        raise OperatorError(
            f"net {net.name!r} uses operators that are not supported: {listed_missing(unknown, REGISTRY)}"
        )
    calls = [Call(op, net.device_option) for op in net.op]
    # A seed's numbers follow from the position of a segment.
    may_rearrange = at_repeats and not any(call.seed is not None and call.op.draws for call in calls)
    if may_rearrange:
        calls = with_late_aliases(calls)
    constants = declared_constants(net)
    cuts = _find_settings(calls, constants)
    cuts |= _find_ragged(calls)
    blocks = list(_blocks(calls, constants)) if at_repeats else []
    if may_rearrange and (attentions := list(find_attentions(calls, set(net.external_output)))):
        blocks = around_attentions(blocks, attentions)
        cuts.add(first_layer(calls))
    repeated = {calls[i] for block in blocks for i in block}
    mark_counted(calls, counted)
    row_work: list[range] = []
    if not (one_off or any(call.hints.is_gradient for call in calls)):
        row_work += find_row_work(calls, constants, repeated)
        cuts.update(find_coarser_stages(calls))
    by_rows = {calls[i] for stretch in row_work for i in stretch}
    cuts.update(edge for stretch in (*blocks, *row_work) for edge in (stretch.start, stretch.stop))
    parts = [run if isinstance(run, Call) else Segment(run, i, one_off) for i, run in enumerate(_runs(calls, cuts))]
    writes = {name for call in calls for name in call.outputs}.union(changing)
    needed = {*net.external_output, *free_blobs(call.definition for call in calls)}
    for part in reversed(parts):
        if isinstance(part, Segment):
            part.needed = needed.intersection(part.outputs)
            part.net_writes = writes
            part.constants = constants
            part.is_repeated = part.calls[0] in repeated
            part.by_rows = part.calls[0] in by_rows
        needed.difference_update(part.outputs)
        needed.update(part.inputs)
    return parts
