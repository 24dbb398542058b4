"""A kernel as PTX, in which each thread of a GPU runs one task."""

import hashlib
import re
from dataclasses import replace
from functools import lru_cache

import llvmlite

from minifw import tuning
from minifw.codegen import compiler, disk_cache
from minifw.codegen.kernel import Function, Launch
from minifw.codegen.memory import Pointer
from minifw.codegen.target import Target

GPU = Target("nvptx64-nvidia-cuda", "sm_75", frozenset({"ptx70"}))
"""The oldest GPU that CUDA 13 runs on. The driver translates its PTX for any later one."""

MAX_PARAMETERS = 512
_NEWER = replace(GPU, features=frozenset({"ptx81"}))
"""For a kernel with more parameters, up to eight times as many. It needs the driver of CUDA 12.1."""

STEP = "minifw_step"
SHARED = "minifw_shared"
"""Functions that a kernel calls to work with the other threads of its block."""
MAX_SHARED_BYTES = 48 << 10

_BLOCK_FUNCTIONS = """
@{symbol}_shared = internal addrspace(3) global [{nbytes} x i8] undef, align 32
define internal ptr @minifw_shared(i32 %nbytes) alwaysinline {{
  ret ptr addrspacecast (ptr addrspace(3) @{symbol}_shared to ptr)
}}
define internal i1 @minifw_step(i32 %number) alwaysinline convergent {{
  %first = icmp eq i32 %number, 0
  br i1 %first, label %go, label %wait
wait:
  call void @llvm.nvvm.barrier.cta.sync.all(i32 0)
  br label %go
go:
  ret i1 true
}}"""

_ENTRY = """
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @{symbol}({parameters}) "nvvm.maxntid"="{block}" "nvvm.minctasm"="{blocks}" {{
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %b = zext i32 %block to i64
  %t = zext i32 %thread to i64
  %first = mul i64 %b, {block}
  %task = add i64 %first, %t
  call void @body(i64 %task, {parameters}) alwaysinline
  ret void
}}"""


def _parameter_type(leaf: object) -> str:
    if isinstance(leaf, Pointer):
        return "ptr"
    return "double" if isinstance(leaf, float) else "i64"


def entry(launch: Launch) -> Function:
    """The GPU's entry point. It takes an address, a float64 or an int64 for each of the launch's leaves."""
    return _entry(launch.function(GPU), tuple(map(_parameter_type, launch.leaves)))


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _entry(body: Function, types: tuple[str, ...]) -> Function:
    parameters = ", ".join(f"{kind} %p{i}" for i, kind in enumerate(types))
    # A GPU would make an unaligned access byte by byte, so its kernels must align each to its whole size.
    text = body.text.replace(f"void @{body.symbol}", "internal void @body").replace(", align 1\n", "\n")
    if shared := re.findall(rf"@{SHARED}\(i32 (\d+)\)", text):
        text = re.sub(rf"declare .* @({STEP}|{SHARED})\(.*", "", text).replace("nounwind", "nounwind convergent")
        text += _BLOCK_FUNCTIONS.format(symbol=body.symbol, nbytes=max(map(int, shared)))
    text += _ENTRY.format(
        symbol=body.symbol, parameters=parameters, block=tuning.GPU_BLOCK, blocks=tuning.GPU_LEAST_BLOCKS
    )
    return Function(body.symbol, text, (), GPU if len(types) <= MAX_PARAMETERS else _NEWER)


def _with_bounded_high_products(code: str) -> str:
    """The high half of a product is below both factors, so a minimum leaves it as it is, but hides where it came from.

    NVIDIA's assembler would join such a product with a 64-bit subtraction after it, and lose the carry of `x - 0`.
    """
    return re.sub(r"mul\.hi\.u32\s+(\S+), (\S+), (\S+);", r"\g<0> min.u32 \1, \1, \3;", code)


def compiled(function: Function) -> bytes:
    key = f"{hashlib.sha256(function.text.encode()).hexdigest()}-{GPU.cpu}-{llvmlite.__version__}"
    if (code := disk_cache.read(key)) is None:
        code = compiler.assembly(function, full_pipeline=True).encode()
        disk_cache.write(key, code)
    return _with_bounded_high_products(code.decode()).encode()
