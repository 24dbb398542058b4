"""Operators that exchange tensors between the ranks of an MPI job. In one process they change nothing."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import FLOATS, INTEGERS, NUMBERS, require_kind
from minifw.ops.train.buckets import Exchange, for_mpi
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.system.mpi import Job, job
from minifw.tensor_types import INT64, Array, DType, TensorType, type_of, widened


class _Packed(Operator, inputs="X+", outputs="Y+", in_place="X:Y", effect=True):
    def check(self) -> None:
        if self.n_outputs != self.n_inputs:
            raise Refusal(f"it has {self.n_inputs} inputs, so it needs as many outputs; got {self.n_outputs}")

    def sent_type(self, dtype: DType) -> DType:
        return dtype

    def facts(self, types: Sequence[TensorType]) -> list[str]:
        settings = ", ".join(f"{name}={getattr(self, name):d}" for name in self.schema.arguments)
        blobs = (f"{name!r} as {kind}" for name, kind in zip(self.definition.input, types, strict=True))
        return [f"{self.definition.type}({settings})", *blobs]

    def exchange(self, ranks: Job, bucket: Array, in_background: bool) -> None:
        raise NotImplementedError

    def forward(self, ctx: Context, *xs: Array) -> list[Array]:
        types = self.infer(*(type_of(x) for x in xs))
        return Exchange(self, ranks, types).finish(ctx, *xs) if (ranks := job()) else list(xs)


class Allreduce(_Packed):
    """Each Y = the sum of its X over the ranks, or with `average` the mean. The tensors travel packed in buckets."""

    average: bool = False

    def infer(self, *xs: TensorType) -> list[TensorType]:
        for name, x in zip(self.definition.input, xs, strict=True):
            require_kind(repr(name), x, FLOATS if self.average else NUMBERS)
        return list(xs)

    def sent_type(self, dtype: DType) -> DType:
        return widened(dtype)

    def exchange(self, ranks: Job, bucket: Array, in_background: bool) -> None:
        ranks.add_up(bucket, in_background)
        if self.average:
            bucket /= ranks.size

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        used = [i for i, dy in enumerate(g.output_gradients) if dy]
        return [g.op("Allreduce", list(map(g.dy, used)), list(map(g.dx, used)))]


class Broadcast(_Packed):
    """Each Y = its X on the rank `root`. Every rank gives an X of the same shape and type."""

    root: int = 0

    def infer(self, *xs: TensorType) -> list[TensorType]:
        ranks = job()
        size = ranks.size if ranks else 1
        require(0 <= self.root < size, f"root must be a rank from 0 to {size - 1}; got {self.root}")
        for name, x in zip(self.definition.input, xs, strict=True):
            require(x.dtype.kind in "fiub", f"{name!r} must have numeric or boolean elements; got {x}")
        return list(xs)

    def exchange(self, ranks: Job, bucket: Array, in_background: bool) -> None:
        ranks.broadcast(bucket, self.root)


def _gathered(ctx: Context, ranks: Job, x: Array, rows: list[int]) -> Array:
    """Every rank's rows, in the order of the ranks."""
    sent = for_mpi(ctx.xp, ranks, ctx.xp.ascontiguousarray(x))
    xp = np if isinstance(sent, np.ndarray) else ctx.xp
    whole = xp.empty((sum(rows), *x.shape[1:]), x.dtype)
    ranks.gather(sent.reshape(-1), whole.reshape(-1), [n * prod(x.shape[1:]) for n in rows])
    return whole


class SparseAllreduce(Operator, inputs="indices values", outputs="all_indices all_values", effect=True):
    """The sum of a sparse gradient over the ranks, or with `average` the mean: their indices as one vector, in the
    order of the ranks, and a row of values for each. The ranks may have different numbers of indices."""

    average: bool = False

    def forward(self, ctx: Context, indices: Array, values: Array) -> list[Array]:
        require_kind("indices", type_of(indices), INTEGERS)
        require_kind("values", type_of(values), FLOATS)
        if values.shape[: indices.ndim] != indices.shape:
            raise Refusal(f"values needs a row for each of {indices.shape} indices; got the shape {values.shape}")
        row = TensorType(values.shape[indices.ndim :], values.dtype)
        parts: list[Any] = [indices.ravel().astype(INT64), values.reshape(indices.size, *row.shape)]
        if not (ranks := job()):
            return parts
        ranks.agree(f"SparseAllreduce(average={self.average:d})", f"{self.definition.input[1]!r} with rows of {row}")
        rows = ranks.comm.allgather(indices.size)
        indices, values = (_gathered(ctx, ranks, part, rows) for part in parts)
        return [indices, values / ranks.size if self.average else values]


class Replicated(Operator, effect=True):
    """Marks a net that every rank runs. Before its first run, ranks that differ in their operators or in the shapes
    of their floating-point inputs are refused, and the blobs named in `shared` take rank 0's values.

    Only rank 0 runs the net's Print, Save and Checkpoint, and each rank reads a shard of a database that they share.
    With `own_random`, each rank draws numbers of its own.
    """

    shared: tuple[str, ...] = ()
    own_random: bool = False

    def forward(self, ctx: Context) -> list[Array]:
        """Nothing happens here. The workspace acts on the mark, because only it sees the whole net."""
        return []
