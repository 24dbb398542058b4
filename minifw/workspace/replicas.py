"""What changes when every rank of an MPI job runs the same net, which the `Replicated` operator declares."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache
from itertools import groupby

from minifw.ops.errors import OperatorError, signature
from minifw.ops.io.checkpoints import Save
from minifw.ops.io.db_input import DBReader, TensorProtosDBInput
from minifw.ops.io.image_input import ImageInput
from minifw.ops.io.printing import Print
from minifw.ops.train.collectives import Broadcast, Replicated
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import CUDA, DBReaderProto, DeviceOption, OperatorDef
from minifw.proto.nets import free_blobs
from minifw.refusals import Refusal, printable
from minifw.runtime.graph import Call
from minifw.system import threads
from minifw.system.cores import processors
from minifw.system.devices import CPU
from minifw.system.mpi import Fact, Job, job
from minifw.workspace.effects import run_effect
from minifw.workspace.store import BlobStore


@cache
def join() -> Job | None:
    """The job, with this machine's cores divided between the ranks that may run on them."""
    if ranks := job():
        cores = processors()
        sharers = sum(not cores.isdisjoint(theirs) for theirs in ranks.machine.allgather(cores))
        if not os.environ.get("MINIFW_THREADS"):
            threads.set_num_threads(max(threads.get_num_threads() // sharers, 1))
    return ranks


def device_of_blob(ws: BlobStore, name: str) -> DeviceOption:
    """Where a blob's value is on this rank, or the CPU if it has none."""
    device = x.device if (blob := ws.find(name)) and (x := blob.tensor()) else CPU
    return DeviceOption() if device == CPU else DeviceOption(device_type=CUDA, device_id=device.number)


class Replica:
    """One rank's copy of a net."""

    def __init__(self, name: str, calls: Sequence[Call], mark: Replicated, ranks: Job, one_off: bool) -> None:
        self.name = name
        self.calls = calls
        self.mark = mark
        self.ranks = ranks
        self.one_off = one_off
        self.salt = ranks.rank if mark.own_random else 0
        """For the random keys. The streams behind them stay equal, so rank 0's checkpoint serves every rank."""
        self._started = False
        readers = (call.inputs[0] for call in calls if isinstance(call.op, TensorProtosDBInput | ImageInput))
        inputs = free_blobs(call.definition for call in calls)
        self._readers: dict[str, object] = dict.fromkeys(reader for reader in readers if reader in inputs)

    @classmethod
    def of(cls, name: str, calls: Sequence[Call], one_off: bool) -> "Replica | None":
        mark = next((call.op for call in calls if isinstance(call.op, Replicated)), None)
        return cls(name, calls, mark, ranks, one_off) if mark and (ranks := join()) else None

    def skips(self, call: Call) -> bool:
        return self.ranks.rank > 0 and isinstance(call.op, Print | Save)

    def _description(self, ws: BlobStore) -> Iterator[Fact]:
        """All that must be equal. Devices, seeds, files, values that are broadcast and lists of indices need not be.

        Blobs are compared by number, because an optimizer names some after the rank's GPU.
        """
        calls = [call for call in self.calls if call.outputs]
        broadcast = {name for call in calls if isinstance(call.op, Broadcast) for name in call.inputs}
        numbers: dict[str, int] = {}
        for call in calls:
            free = call.op.traits.effect or broadcast.issuperset(call.outputs)
            arguments = "".join(sorted(f" {x.name}={argument_value(x)!r}" for x in call.definition.arg if not free))
            blobs = [[numbers.setdefault(name, len(numbers)) for name in side] for side in (call.inputs, call.outputs)]
            yield f"{call.definition.type}{blobs}{arguments}", signature(call.definition) + printable(arguments[:500])
        for name in free_blobs(call.definition for call in calls):
            if (blob := ws.find(name)) and (x := blob.tensor()) and x.type.dtype.kind == "f":
                yield f"{numbers[name]} {x.type}", f"{name!r} as {x.type}"

    def _sharded(self, name: str, reader: DBReader) -> DBReader:
        """Ranks that would all read the whole of one database, known by its first record, get a shard each."""
        self.ranks.agree(f"a new reader {name!r}")
        state = DBReaderProto(source=reader.state.source, db_type=reader.state.db_type)
        shard = reader.state.shard_id
        shards = reader.state.num_shards
        if not self.ranks.all_same([repr(DBReader(copy(state)).read(1)), f"{shard} of {shards}"]):
            return reader
        if shards > 1:
            problem = f"reader {name!r} would give every rank shard {shard} of {shards} of {state.source}"
            advice = "Resume with data_parallel.load in place of Load, or give each rank its own shard_id"
            raise OperatorError(f"net {self.name!r}: {problem}. {advice}")
        state.num_shards = self.ranks.size
        state.shard_id = self.ranks.rank
        return DBReader(state)

    def before_run(self, ws: BlobStore) -> None:
        if not self._started:
            self._start(ws)
        for name, known in self._readers.items():
            if ws.has_blob(name) and isinstance(reader := ws.fetch(name), DBReader) and reader is not known:
                self._readers[name] = reader = self._sharded(name, reader)
                ws.feed(name, reader)

    def _start(self, ws: BlobStore) -> None:
        """A net that is run once at a time starts every time."""
        try:
            self.ranks.agree(*self._description(ws))
        except Refusal as refusal:
            raise OperatorError(f"net {self.name!r}: {refusal}") from None
        for option, group in groupby(self.mark.shared, lambda name: device_of_blob(ws, name)):
            names = list(group)
            run_effect(Call(OperatorDef(type="Broadcast", input=names, output=names, device_option=option)), ws, [])
        self._started = not self.one_off
