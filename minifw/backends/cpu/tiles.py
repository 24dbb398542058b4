"""Winograd's transform of a whole batch, for products whose tasks all need the same tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Cut, Job, ceil_div, round_up, task_count
from minifw.backends.cpu.winograd import Image, Matrix, transform_tiles
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, pieces
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most

RUN = 32  # tiles whose pixels stay in the cache from one block of channels to the next


@kernel
def _transform(
    matrix: Matrix, step: int, channels: int, width: int, *, x: Pointer, image: Image, cut: Cut, to: Pointer, plane: Int
) -> None:
    lanes, (first, stop) = builder().target.lanes(x.dtype), cut.range(task_index())
    for start in loop(stop, first, RUN):
        for c, count in pieces(channels, width):
            out, end = (
                to + c // width * len(matrix) ** 2 * plane + start * round_up(count, lanes),
                at_most(start + RUN, stop),
            )
            transform_tiles(
                matrix, step, count, x=x + c, pitch=channels, image=image, first=start, stop=end, to=out, plane=plane
            ).call()


@dataclass(frozen=True)
class Tiles:
    """The result is (block of `width` channels, plane, tile, channel)."""

    algorithm: ClassVar[str] = "WINOGRAD"
    columns: ClassVar[int] = 0
    reduces: ClassVar[bool] = False
    summary: ClassVar[tuple[str, int]] = "transform", 0

    matrix: Matrix
    step: int
    image: Image
    count: int
    channels: int
    width: int
    lanes: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.width)

    @property
    def plane(self) -> int:
        return self.count * round_up(self.width, self.lanes) + self.lanes

    @property
    def size(self) -> int:
        return self.blocks * len(self.matrix) ** 2 * self.plane

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        cycles = self.size / self.lanes * 4
        cut, to = Cut.into(self.count, task_count(cycles)), epilogue.arrays.stores[0]
        launch = _transform(
            self.matrix,
            self.step,
            self.channels,
            self.width,
            x=inputs[0],
            image=self.image,
            cut=cut,
            to=to,
            plane=self.plane,
        )
        yield Job(launch, cut.parts, cycles)
