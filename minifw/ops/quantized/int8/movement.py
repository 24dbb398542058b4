"""Rearranging Int8 blobs, which keep their scale and zero point."""

from minifw.ops.nn.channels import ChannelShuffle
from minifw.ops.quantized.int8.family import OnBytes
from minifw.ops.shape_rules import MAX_RANK
from minifw.ops.tensor.reshaping import Flatten, Reshape, Transpose
from minifw.ops.tensor.slicing import Concat, Slice
from minifw.refusals import require


class Int8Concat(OnBytes, Concat, outputs="Y split_info?"):
    """Concat of Int8 blobs that are quantised alike. With neither `axis` nor `order`, it joins along the first axis."""

    def check(self) -> None:
        super().check()
        if self.axis is None and "order" not in vars(self):
            self.axis = 0


class Int8ChannelShuffle(OnBytes, ChannelShuffle):
    """ChannelShuffle of an Int8 blob."""


class Int8Flatten(OnBytes, Flatten):
    """Flatten of an Int8 blob."""


class Int8Reshape(OnBytes, Reshape):
    """Reshape of an Int8 blob."""


class Int8Slice(OnBytes, Slice):
    """Slice of an Int8 blob. In place of `starts` and `ends`, `start_idx` and `end_idx` may cut the axis `dim`."""

    dim: int | None = None
    start_idx: int = 0
    end_idx: int = -1

    def check(self) -> None:
        super().check()
        if self.dim is None or self.starts or self.ends:
            return
        require(0 <= self.dim < MAX_RANK, f"dim must be from 0 to {MAX_RANK - 1}; got {self.dim}")
        self.starts = (*[0] * self.dim, self.start_idx)
        self.ends = (*[-1] * self.dim, self.end_idx)


class Int8Transpose(OnBytes, Transpose):
    """Transpose of an Int8 blob."""
