"""A place where arrays live and kernels run."""

from typing import NamedTuple


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return "the CPU" if self == CPU else f"GPU {self.number}"


CPU = Device("cpu")
