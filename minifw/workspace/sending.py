"""Sending the first buckets of an Allreduce while the segment before it still computes the others."""

from collections.abc import Sequence
from typing import NamedTuple

from minifw.backends.values import Value
from minifw.ops.io.printing import Print
from minifw.ops.train.buckets import Exchange
from minifw.ops.train.collectives import Allreduce, Replicated
from minifw.refusals import Refusal
from minifw.runtime.graph import Call
from minifw.runtime.replay import SegmentPlan
from minifw.runtime.segment import Part
from minifw.system.devices import CPU
from minifw.system.mpi import job
from minifw.workspace.store import BlobStore


def following_allreduce(parts: Sequence[Part], position: int) -> Call | None:
    """That which comes after the segment at a position, with nothing between them that changes a blob."""
    for part in (parts[i] for i in range(position + 1, len(parts))):
        if not isinstance(part, Call):
            break
        if isinstance(part.op, Allreduce) and part.device == CPU and (ranks := job()) and ranks.has_background:
            return part
        if not isinstance(part.op, Replicated | Print):
            break
    return None


class HeadStart(NamedTuple):
    call: Call
    exchange: Exchange
    sources: list[int | Value]
    """For each of the call's inputs, its position among the plan's outputs, or the value that it has already."""

    @classmethod
    def of(cls, call: Call, plan: SegmentPlan, ws: BlobStore) -> "HeadStart | None":
        """None if there is something wrong with the inputs. The operator then says what."""
        op = call.op
        ranks = job()
        assert ranks and isinstance(op, Allreduce)
        positions = {name: i for i, name in enumerate(plan.names)}
        sources: list[int | Value] = []
        for name in call.inputs:
            if name in positions:
                sources.append(positions[name])
            elif name not in plan.last and (blob := ws.find(name)) and isinstance(blob.content, Value):
                sources.append(blob.content)
            else:
                return None
        forms = [plan.outputs[x].form if isinstance(x, int) else x.form for x in sources]
        try:
            call.check_inputs(forms)
            return cls(call, Exchange(op, ranks, op.infer(*(form.type for form in forms))), sources)
        except Refusal:
            return None

    def run(self, plan: SegmentPlan, inputs: Sequence[Value]) -> Sequence[Value]:
        buckets = [[self.sources[i] for i in members] for members in self.exchange.buckets[:-1]]
        waiting = iter(buckets)

        def send(outputs: Sequence[Value]) -> None:
            self.exchange.send_early([(outputs[x] if isinstance(x, int) else x).data for x in next(waiting)])

        return plan.run_in_steps(inputs, [[x for x in bucket if isinstance(x, int)] for bucket in buckets], send)
