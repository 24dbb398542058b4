"""The processor that kernels are compiled for, as data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache

from minifw import tuning
from minifw.system.locks import cached_property, compiling
from minifw.tensor_types import DType


@dataclass(frozen=True, eq=False)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    checked: bool = False
    """Test every load and store against its buffer."""

    @cached_property
    def description(self) -> str:
        return " ".join([self.triple, self.cpu, *sorted(self.features)])

    @cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @cached_property
    def has_masks(self) -> bool:
        """Loads and stores of some lanes cost no more than those of all."""
        return "avx512bw" in self.features

    @property
    def has_half(self) -> bool:
        return "f16c" in self.features or not self.is_x86

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_vnni(self) -> bool:
        return ("avx512vnni" if self.has_masks else "avxvnni") in self.features

    @property
    def has_bfloat16(self) -> bool:
        return "avx512bf16" in self.features

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if "avx2" in self.features else 16

    @cached_property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_masks else 32

    @property
    def cache_bytes(self) -> int:
        """The cache that a core has to itself."""
        return tuning.AVX512_CACHE_BYTES if self.has_masks else tuning.CACHE_BYTES

    def lanes(self, dtype: DType) -> int:
        """Narrow types are widened to 32 bits for arithmetic, so they have as many lanes as those."""
        return self.vector_bytes // max(dtype.itemsize, 4)


_PORTABLE = {
    "avx2": ("x86_64", "haswell", "avx2 fma f16c"),
    "sse4": ("x86_64", "nehalem", "sse4.2"),
    "neon": ("aarch64", "generic", "neon"),
}


def _host(checked: bool) -> Target:
    with compiling:
        import llvmlite.binding as llvm

        triple = llvm.get_process_triple().replace("arm64-", "aarch64-")  # Apple's name for it
        features = {feature for feature, present in llvm.get_host_cpu_features().items() if present}
        if triple.startswith("aarch64"):
            features.add("neon")  # which they all have, though on macOS LLVM lists no features
        return Target(triple, llvm.get_host_cpu_name(), frozenset(features), checked)


@cache
def named(name: str = "host", checked: bool = False) -> Target:
    """The host, or a processor with narrower vectors."""
    host = _host(checked)
    if name == "host":
        return host
    if name not in _PORTABLE:
        raise ValueError(f"MINIFW_TARGET must be one of host, {', '.join(_PORTABLE)}; got {name!r}")
    machine, cpu, needs = _PORTABLE[name]
    triple = host.triple if host.triple.startswith(machine) else f"{machine}-unknown-linux-gnu"
    return replace(host, triple=triple, cpu=cpu, features=frozenset(needs.split()))


def runs_here(target: Target) -> bool:
    return target.triple == named().triple and target.features <= named().features


@cache
def _default() -> Target:
    target = named(os.environ.get("MINIFW_TARGET") or "host", os.environ.get("MINIFW_CHECKED", "") not in ("", "0"))
    if not runs_here(target):
        raise RuntimeError(f"this processor cannot run MINIFW_TARGET={os.environ['MINIFW_TARGET']}")
    return target


_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def current() -> Target:
    return _chosen.get() or _default()


@contextmanager
def using(target: Target) -> Iterator[None]:
    """Make the plans of this block, in this thread alone, for another target."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)
