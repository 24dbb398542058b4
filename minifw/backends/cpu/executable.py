"""Expressions compiled to a table of launches, which runs as one native call between definitions."""

import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minifw.backends.arena import place_buffers
from minifw.backends.cpu import threads
from minifw.backends.cpu.memory import another_arena, arenas_for
from minifw.backends.cpu.schedule import jobs_for, place_scratch
from minifw.backends.cpu.slicing import sliced
from minifw.backends.rounding import ceil_div
from minifw.backends.stages import ARENA_SLOT, Schedule, definition_call, resolve
from minifw.codegen import compiler, target
from minifw.codegen.kernel import Address
from minifw.ops.types import DType, Shape
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr

MAX_CALL_CYCLES = 5e8  # after which Python gets a turn, to notice Ctrl-C


class _Memory:
    def __init__(self, address: int, shape: Shape, strides: Shape | None, dtype: DType, writable: bool) -> None:
        steps = strides and tuple(stride * dtype.itemsize for stride in strides)
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (address, not writable),
            "strides": steps,
        }


def _view(at: Address, bases: Sequence[int], shape: Shape, strides: Shape | None, writable: bool) -> Any:
    return np.asarray(_Memory(resolve(at, bases), shape, strides, at.dtype, writable))


class Executable:
    """`run` takes the address of each input, and then of each output."""

    def __init__(self, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> None:
        self.target = target.current()
        schedule = Schedule(inputs, outputs, sliced)
        self.stages, self._data = schedule.stages, schedule.data
        self._data_addresses = [array.ctypes.data for array in self._data]
        stage_jobs = [jobs_for(stage) for stage in self.stages]
        self._scratch_start = place_buffers(self.stages)
        self._scratch = max((place_scratch(job) for jobs in stage_jobs for job in jobs), default=0)
        self._pack = struct.Struct(f"{ARENA_SLOT + 1 + len(self._data) + len(inputs) + len(outputs)}Q").pack
        self._arenas = 0, arenas_for(0)  # with the number of threads that they have scratch memory for

        words: list[int] = []
        rows: list[list[int]] = []
        self._staged: list[list[Any]] = []  # for each stage, its calls: (first row, rows, cycles), or a definition
        for stage, jobs in zip(self.stages, stage_jobs, strict=True):
            quietly = np.errstate(all="ignore")
            self._staged.append([quietly(definition_call(stage, np, _view))] if stage.kind == ex.CALL else [])
            for job in jobs:
                function, start = compiler.address_of(job.launch.entry(self.target)), len(words)
                words += job.launch.words(self.target.checked)
                step = max(ceil_div(job.tasks, 1 + int(job.cycles // MAX_CALL_CYCLES)), threads.get_num_threads())
                for first in range(0, job.tasks, step):
                    self._staged[-1].append((len(rows), 1, job.cycles * min(step / job.tasks, 1), job.tasks > 1))
                    rows.append([function, start, first, min(first + step, job.tasks)])
        self._words, self._table = np.array(words, np.int64), np.array(rows, np.int64).reshape(-1, threads.ROW)
        self._table[:, 1] = self._words.ctypes.data + 8 * self._table[:, 1]
        self._calls = list(self._joined([call for calls in self._staged for call in calls]))

    def _joined(self, calls: Sequence[Any]) -> Iterator[Any]:
        """Consecutive rows as (address, rows, parallel), and the definitions between them."""
        first = count = cycles = 0
        parallel = False
        for call in (*calls, None):
            if count and (not isinstance(call, tuple) or cycles > MAX_CALL_CYCLES):
                yield self._table.ctypes.data + first * threads.ROW * 8, count, parallel
                count = cycles = 0
                parallel = False
            if isinstance(call, tuple):
                first = first if count else call[0]
                count, cycles, parallel = count + 1, cycles + call[2], parallel or call[3]
            elif call:
                yield call

    def run(self, addresses: Sequence[int], seconds: list[float] | None = None) -> None:
        """With a list, append the time of each stage."""
        pool, (room, arenas) = threads.pool(), self._arenas
        if pool.threads > room:
            arenas = arenas_for(self._scratch_start + self._scratch * pool.threads)
            self._arenas = pool.threads, arenas
        try:
            arena = arenas.pop()
        except IndexError:
            arenas, arena = another_arena(arenas)
        bases = (arena[0] + self._scratch_start, self._scratch, arena[0], *self._data_addresses, *addresses)
        packed = self._pack(*bases)
        for calls in (self._calls,) if seconds is None else [list(self._joined(calls)) for calls in self._staged]:
            start = seconds is not None and time.perf_counter()
            for call in calls:
                if type(call) is tuple:
                    pool.run(call[0], call[1], packed, call[2])
                else:
                    call(bases)
            if seconds is not None:
                seconds.append(time.perf_counter() - start)
        arenas.append(arena)
        if self.target.checked and compiler.fault.value:
            compiler.fault.value = 0
            raise AssertionError("a kernel reached outside its buffers")
