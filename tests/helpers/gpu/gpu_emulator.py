"""The stand-in's kernels and cuBLAS.

A kernel is compiled to PTX and loaded as on a GPU, and its arguments are held to that PTX's parameters. What runs is
the same kernel compiled for the host in checked mode, once with the threads in each order. A block ends before the next
one starts.
"""

import ctypes
import hashlib
import re
import struct
import subprocess
import sys
import tempfile
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from helpers.gpu import cuda_stand_in as cuda
from minifw import tuning
from minifw.backends.cuda import cublas, threads
from minifw.codegen import compiler, ptx, target
from minifw.codegen.kernel import Address, Function
from minifw.codegen.memory import FAULT

unassembled = {}
"""The PTX of each kernel that has been loaded since `assemble` last ran."""
_seen = set()

_DRIVER = """
define void @run_steps(ptr %kernel, ptr %words, ptr %bases, ptr %shared, i64 %first, i64 %step, i64 %stop) {
start:
  br label %next
next:
  %task = phi i64 [%first, %start], [%following, %next]
  call void %kernel(i64 %task, ptr %words, ptr %bases, ptr %shared)
  %following = add i64 %task, %step
  %done = icmp eq i64 %following, %stop
  br i1 %done, label %end, label %next
end:
  ret void
}"""
_BLOCK_FUNCTIONS = f"""
define internal i1 @{ptx.STEP}(i32 %number, ptr %bases) {{
  %at = getelementptr i64, ptr %bases, i64 1
  %running = load i32, ptr %at
  %is = icmp eq i32 %number, %running
  ret i1 %is
}}
define internal ptr @{ptx.SHARED}(i64 %nbytes, ptr %scratch) {{
  ret ptr %scratch
}}"""
_STEP = re.compile(rf"@{ptx.STEP}\(i32 (\d+)\)")
_SHARED = re.compile(rf"@{ptx.SHARED}\(i32 (\d+)\)")
_ACCESS = re.compile(r"^.*(?:load|store) (?:<(\d+) x )?(half|float|double|i\d+)\b.*ptr (%\w+), align 1$", re.M)


def _with_alignment_checks(text):
    """A GPU faults on an access that is not aligned to its whole size."""

    def checked(match):
        lanes, kind, pointer = match.groups()
        size = int(lanes or 1) * ({"half": 2, "float": 4, "double": 8}.get(kind) or int(kind[1:]) // 8)
        if not lanes:
            return match[0]
        name = f"%aligned{match.start()}"
        lines = [f"{name} = ptrtoint ptr {pointer} to i64", f"{name}.low = and i64 {name}, {size - 1}"]
        return "\n".join([*lines, f"atomicrmw or ptr @{FAULT}, i64 {name}.low monotonic", match[0]])

    return _ACCESS.sub(checked, text)


def _with_steps(text):
    """All threads of a block take one step, whose number follows the bases, and then all take the next."""
    text = re.sub(rf"declare .* @({ptx.STEP}|{ptx.SHARED})\(.*", "", text)
    text = _STEP.sub(rf"@{ptx.STEP}(i32 \1, ptr %bases)", text)
    return _SHARED.sub(rf"@{ptx.SHARED}(i64 \1, ptr %scratch)", text) + _BLOCK_FUNCTIONS


@cache
def _host():
    """Without masked accesses, which a GPU lacks too."""
    host = target.named(checked=True)
    return replace(host, features=frozenset(name for name in host.features if not name.startswith(("avx512", "avx10"))))


@cache
def _on_host(function):
    text = _with_steps(_with_alignment_checks(function.text))
    symbol = f"emulated_{hashlib.sha256((text + function.symbol).encode()).hexdigest()[:32]}"
    return compiler.address_of(Function(symbol, text.replace(function.symbol, symbol), (), function.target))


@cache
def _run_threads():
    address = compiler.address_of(Function("run_steps", _DRIVER, (), target.named()))
    return ctypes.CFUNCTYPE(None, *[c_void_p] * 4, c_int64, c_int64, c_int64)(address)


def run_threads(launch, arguments, tasks):
    """Run a range of a kernel's threads. Each pointer is confined to the buffer that the plan gave it."""
    words = []
    for leaf, x in zip(launch.leaves, arguments, strict=True):
        if isinstance(leaf, Address):
            start = x - leaf.offset * leaf.dtype.itemsize
            words += [0, x, start, start + leaf.buffer.nbytes]
        else:
            words.append(struct.unpack("q", struct.pack("d", x))[0] if isinstance(x, float) else x)
    words = np.array(words, np.int64)
    function = launch.entry(_host())
    shared = cuda.aligned_bytes(max(map(int, _SHARED.findall(function.text)), default=0))
    steps = sorted({*map(int, _STEP.findall(function.text))})
    together = tuning.GPU_BLOCK if steps else len(tasks)
    bases = np.zeros(2, np.int64)
    run = partial(_run_threads(), _on_host(function), words.ctypes.data, bases.ctypes.data, shared.ctypes.data)
    for first in range(0, len(tasks), together):
        block = tasks[first : first + together]
        shared[:] = 255
        for bases[1] in steps or [0]:
            run(block.start, block.step, block.stop)
    if compiler.fault.value:
        compiler.fault.value = 0
        pytest.fail(f"{launch.body.__name__} made an access that is outside its buffer, or not aligned")


class Module:
    def load(self, cubin):
        cuda.outside_capture("loading a module")
        self.ptx, self.gpu = cubin.decode(), cuda.current_gpu()

    def get_function(self, name):
        if name not in _seen:
            _seen.add(name)
            unassembled[name] = self.ptx
        return _Function(self, name)


class _Function:
    def __init__(self, module, name):
        parameters, rest = re.search(rf"\.entry {name}\((.*?)\)(.*)", module.ptx, re.S).groups()
        self.kinds = re.findall(r"\.param \.([a-z]\d+)( \.ptr)?", parameters)
        self.gpu, self.block, self.launch = module.gpu, int(re.search(r"\.maxntid (\d+)", rest)[1]), None

    def __call__(self, grid, block, args):
        assert (type(grid), type(args), block, self.gpu) == (tuple, tuple, (self.block,), cuda.current_gpu())
        assert 0 < grid[0] < 2**31 and len(grid) == 1
        # CuPy passes Python's numbers in 64 bits, and checks nothing.
        for (kind, is_pointer), leaf, x in zip(self.kinds, self.launch.leaves, args, strict=True):
            assert kind in {int: ("u64", "b64"), float: ("f64", "b64")}[type(x)], f"{x!r} is passed for .{kind}"
            assert bool(is_pointer) == isinstance(leaf, Address)
        cuda.queue(lambda: self._run(grid[0] * block[0], args))

    def _run(self, count, args):
        pointers = [(leaf, x) for leaf, x in zip(self.launch.leaves, args, strict=True) if isinstance(leaf, Address)]
        buffers = [cuda.memory_at(x - leaf.offset * leaf.dtype.itemsize, leaf.buffer.nbytes) for leaf, x in pointers]
        before = [buffer.copy() for buffer in buffers]
        run_threads(self.launch, args, range(count))
        forwards = [buffer.copy() for buffer in buffers]
        for buffer, content in zip(buffers, before, strict=True):
            buffer[:] = content
        run_threads(self.launch, args, range(count)[::-1])
        if not all(map(np.array_equal, buffers, forwards)):
            pytest.fail(f"{self.launch.body.__name__} depends on the order of its threads")


def ptxas():
    """NVIDIA's assembler, or None."""
    try:
        return next(file.locate() for file in metadata.files("nvidia-cuda-nvcc-cu12") if file.stem == "ptxas")
    except metadata.PackageNotFoundError:
        return None


def assemble():
    """Assemble the kernels that were loaded for two generations of GPU. No convolution may spill registers."""
    texts = [unassembled.pop(name) for name in list(unassembled)]
    if not (texts and ptxas()):
        return
    start = ".visible .entry"
    with tempfile.TemporaryDirectory() as folder:
        header = max(text.split(start)[0] for text in texts)  # with the latest version of PTX
        joined = start.join([header, *(text.split(start)[1] for text in texts)])
        (Path(folder) / "all.ptx").write_text(joined)
        for architecture in ("sm_80", "sm_90"):
            command = [ptxas(), "--warn-on-spills", "-arch", architecture, "all.ptx"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0 and not re.search("'(convolve|filter_gradient|_together)_", result.stderr), (
                result.stderr
            )


def _unpacked(arguments, *kinds):
    assert [type(x) for x in arguments] == list(kinds), "these are not the types in cublas_api.h"
    return [x.value or 0 for x in arguments]


def to_tf32(x):
    return (np.array(x).view(np.uint32) & 0xFFFFE000).view(np.float32)


class Cublas:
    """Column-major products, with the rules of cuBLAS's manual."""

    TYPES = (np.float32, np.float64, np.float16)
    COMBINATIONS = (
        (64, 2, 2, np.float16),
        (68, 2, 2, np.float32),
        (68, 2, 0, np.float32),
        (68, 0, 0, np.float32),
        (77, 0, 0, np.float32),
        (70, 1, 1, np.float64),
    )
    """The compute type, the type of A and B, that of C, and that of alpha and beta."""

    def __init__(self):
        self.handles = [None]

    def cublasCreate_v2(self, handle):
        cuda.outside_capture("cublasCreate")
        handle.contents.value = len(self.handles)
        self.handles.append({"gpu": cuda.current_gpu(), "stream": 0, "workspace": None})

    def cublasSetStream_v2(self, *arguments):
        handle, stream = _unpacked(arguments, c_void_p, c_void_p)
        self.handles[handle] |= {"stream": stream, "workspace": None}

    def cublasSetWorkspace_v2(self, *arguments):
        handle, address, size = _unpacked(arguments, c_void_p, c_void_p, c_size_t)
        assert address % 256 == 0
        self.handles[handle]["workspace"] = cuda.memory_at(address, size)

    def cublasGemmEx_64(self, *x):
        zero = c_int64()
        self.cublasGemmStridedBatchedEx_64(*x[:10], zero, *x[10:13], zero, *x[13:17], zero, c_int64(1), *x[17:])

    def cublasGemmStridedBatchedEx_64(self, *arguments):
        matrix = (c_void_p, c_int, c_int64, c_int64)
        kinds = (c_void_p, c_int, c_int, *[c_int64] * 3, c_void_p, *matrix, *matrix, c_void_p, *matrix)
        values = _unpacked(arguments, *kinds, c_int64, c_int, c_int)
        (handle, ta, tb, m, n, k, alpha), a, b, beta = values[:7], values[7:11], values[11:15], values[15]
        c, (batch, compute, algorithm), state = values[16:20], values[20:], self.handles[handle]
        assert (state["gpu"], algorithm, a[1]) == (cuda.current_gpu(), -1, b[1])
        [scalar] = [row[3] for row in self.COMBINATIONS if row[:3] == (compute, a[1], c[1])]
        alpha, beta = (np.frombuffer(ctypes.string_at(x, scalar().itemsize), scalar)[0] for x in (alpha, beta))
        if state["workspace"] is None:
            cuda.outside_capture("the allocation of a workspace")

        def view(address, kind, pitch, spacing, rows, columns, transposed):
            assert pitch >= (columns if transposed else rows)
            strides = (spacing, pitch, 1) if transposed else (spacing, 1, pitch)
            return cuda.strided_at(address, self.TYPES[kind], (batch, rows, columns), strides)

        def work():
            left, right, out = view(*a, m, k, ta), view(*b, k, n, tb), view(*c, m, n, False)
            left, right = (to_tf32(x) if compute == 77 else x.astype(scalar) for x in (left, right))
            with np.errstate(all="ignore"):
                out[...] = alpha * (left @ right) + (beta * out if beta else 0)

        cuda.queue(work, state["stream"])


def _load(gpu, launch, load=threads.load):
    function = load(gpu, launch)
    if isinstance(function, _Function):
        function.launch = launch
    return function


def _library(real=cublas.library, emulated=Cublas()):  # noqa: B008, one for the process
    return emulated if getattr(sys.modules.get("cupy"), "cuda", None) is cuda else real()


# With the real CuPy, these two change nothing.
threads.load, cublas.library, cuda.Module = _load, _library, Module
