"""Launches captured as CUDA graphs, between the fallbacks that cannot be."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu
from minifw.codegen.kernel import Callback


def launch_all(calls: Sequence[Callback], bases: Sequence[int]) -> None:
    for call in calls:
        call(bases)


class Piece(NamedTuple):
    is_capturable: bool
    calls: list[Callback]


class Graphs:
    """A graph fixes its addresses. The memory pool and the ring hand out the same few in turn, so there is a graph for
    each set of addresses that has come up twice."""

    def __init__(self, gpu: Gpu, pieces: Sequence[Piece]) -> None:
        self._gpu = gpu
        runs = groupby((piece for piece in pieces if piece.calls), lambda piece: piece.is_capturable)
        self._pieces = [Piece(capturable, [call for piece in run for call in piece.calls]) for capturable, run in runs]
        self._graphs: OrderedDict[tuple[int, ...], list[Any] | None] = OrderedDict()
        self._has_failed = False

    def _capture(self, piece: Piece, bases: Sequence[int]) -> Any:
        """The graph, or None."""
        if self._has_failed or not piece.is_capturable:
            return None
        with self._gpu.capture_stream as stream:
            try:
                stream.begin_capture()
                try:
                    launch_all(piece.calls, bases)
                except BaseException:
                    with suppress(Exception):
                        stream.end_capture()
                    raise
                return stream.end_capture()
            except Exception as problem:
                logging.getLogger(__name__).warning("a net runs as plain launches; its capture failed: %s", problem)
                self._has_failed = True
                return None

    def _graphs_for(self, bases: tuple[int, ...]) -> list[Any]:
        """For each piece, its graph or None."""
        was_seen = bases in self._graphs
        graphs = self._graphs.pop(bases, None)
        if was_seen and graphs is None:
            graphs = [self._capture(piece, bases) for piece in self._pieces]
        self._graphs[bases] = graphs
        if len(self._graphs) > tuning.GPU_MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return graphs or [None] * len(self._pieces)

    def launch(self, bases: tuple[int, ...]) -> None:
        """The GPU must be active, and its lock held."""
        for piece, graph in zip(self._pieces, self._graphs_for(bases), strict=True):
            if graph is None:
                launch_all(piece.calls, bases)
            else:
                graph.launch()
