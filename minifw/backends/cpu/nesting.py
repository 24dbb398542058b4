"""Kernels whose work is itself traced: its expressions are compiled as usual, and run within one stage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from minifw.backends.cpu.table import staged
from minifw.codegen.kernel import ARENA_SLOT, Address, Launch
from minifw.compiler.ir.expressions import Expr
from minifw.compiler.ir.sink import Sink
from minifw.tensor_types import UINT8


def nested_launches(
    inputs: Sequence[Expr], outputs: Sequence[Expr], places: Sequence[Address], sink: Sink
) -> Iterator[tuple[Launch, list[int | None]]]:
    """`places` has the address of each input and then of each output.

    With each launch comes, for each of its leaves, the number of the place that it points into, if any.
    """
    (_, data), waves, arena_bytes = staged(inputs, outputs)
    first_slot = ARENA_SLOT + 1 + len(data)
    numbers = {first_slot + i: i for i in range(len(places))}
    starts = {slot: places[i] for slot, i in numbers.items()} | {ARENA_SLOT: sink.temporary(UINT8, arena_bytes)}
    for launch in (launch for wave in waves for member in wave for launch in member.launches):
        assert isinstance(launch, Launch)
        slots = [x.buffer.slot if isinstance(x, Address) and not x.buffer.per_thread else 0 for x in launch.leaves]
        leaves = [
            (starts[slot].view(UINT8) + x.buffer.start).view(x.dtype) + x.offset if slot else x
            for x, slot in zip(launch.leaves, slots, strict=True)
        ]
        yield replace(launch, leaves=leaves, is_piece=False), [numbers.get(slot) for slot in slots]
