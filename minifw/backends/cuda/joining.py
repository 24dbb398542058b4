"""Small loops whose results no stage reads, such as a net's updates. They run last, many in one launch."""

from collections.abc import Iterator, Sequence

from minifw import tuning
from minifw.backends.cuda.loops import elementwise_launch
from minifw.codegen import ptx
from minifw.codegen.kernel import ARENA_SLOT, Launch
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.stage import Stage


def _is_small_loop(stage: Stage) -> bool:
    fills_the_gpu = stage.size > tuning.GPU_ENOUGH_THREADS * tuning.GPU_VECTOR
    return stage.head is None and not stage.sink.reduces and not fills_the_gpu


def put_off(stages: Sequence[Stage]) -> tuple[list[Stage], list[Stage]]:
    """The stages that keep their order, and the loops that can follow them in any."""
    read = {buffer for stage in stages for buffer in stage.buffers_read}

    def can_wait(stage: Stage) -> bool:
        return _is_small_loop(stage) and all(x.slot != ARENA_SLOT and x not in read for x in stage.buffers_written)

    return [stage for stage in stages if not can_wait(stage)], list(filter(can_wait, stages))


def joined(loops: Sequence[Stage]) -> Iterator[Launch]:
    group: list[Sink] = []
    arguments = 0
    for sink in (loop.sink for loop in loops):
        own = sum(map(len, sink.arrays))
        if group and (arguments + own > ptx.MAX_PARAMETERS or len(group) == tuning.GPU_JOINED_LOOPS):
            yield elementwise_launch(group)
            group = []
            arguments = 0
        group.append(sink)
        arguments += own
    if group:
        yield elementwise_launch(group)
