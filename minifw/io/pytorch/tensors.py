"""PyTorch's tensors as values, and arrays as tensors, without copies. PyTorch's threads as ours."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.cpu import threads
from minifw.backends.cpu.memory import Borrowed
from minifw.backends.values import Form, Value, form_of
from minifw.compiler.ir.layouts import dense_strides, memory_order
from minifw.io.pytorch.rules import DTYPES
from minifw.runtime.transfer import to_value
from minifw.system.devices import CPU
from minifw.system.threads import on_own_threads, usable

T = TypeVar("T")


@lru_cache(maxsize=tuning.REMEMBERED_FORMS)
def _form(size: torch.Size, steps: tuple[int, ...], dtype: torch.dtype) -> Form | None:
    """None unless the elements fill their memory, in whatever order."""
    shape = tuple(size)
    strides = tuple(0 if extent == 1 else step for extent, step in zip(shape, steps, strict=True))
    if 0 in shape or strides == dense_strides(shape):
        return form_of(shape, DTYPES[dtype])
    is_dense = strides == dense_strides(shape, memory_order(strides))
    return form_of(shape, DTYPES[dtype], CPU, strides) if is_dense else None


def as_value(x: Any) -> Value:
    """Of a tensor or a number."""
    if not isinstance(x, torch.Tensor):
        return to_value("", np.asarray(x), CPU)
    form = _form(x.shape, x.stride(), x.dtype)
    address = x.data_ptr()
    if form and address and x.dtype is not torch.bfloat16:
        return Borrowed(address, form, x)
    if not x.numel():
        return to_value("", np.empty(x.shape, DTYPES[x.dtype]), CPU)
    wide = torch.float32 if x.dtype is torch.bfloat16 else x.dtype
    return as_value(torch.empty_like(x, dtype=wide).copy_(x.detach()))  # autograd's zeros have no memory


@cache
def _inverse(order: Sequence[int]) -> Sequence[int] | None:
    return None if list(order) == sorted(order) else tuple(np.argsort(order))


def as_tensor(array: NDArray[Any], order: tuple[int, ...]) -> torch.Tensor:
    """From an array that has the tensor's axes in that order. It is no view, so it may be changed in place."""
    axes = _inverse(order)
    return torch.from_numpy(array if axes is None else array.transpose(axes))


@cache
def _openmp() -> ctypes.CDLL | None:
    """PyTorch's, if that has GCC's interface. Looking a name up in a library also looks in those that it needs."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


_own = threading.local()


def _with_team(team: threads.Team, run: Callable[..., T], arguments: Sequence[Any]) -> T:
    threads.team.set(team)
    return run(*arguments)


def on_pytorchs_threads(run: Callable[..., T], *arguments: Any) -> T:
    if not (openmp := _openmp()):
        return run(*arguments)
    count = torch.get_num_threads()
    if getattr(_own, "count", 0) != count:
        _own.team = threads.Team(usable(count), openmp)
        _own.count = count
    result: T = on_own_threads(_own.team.threads, _with_team, _own.team, run, arguments)
    return result
