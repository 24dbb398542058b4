"""From LLVM text to machine code in this process."""

import ctypes
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from minifw.codegen import disk_cache
from minifw.codegen.kernel import Function
from minifw.codegen.memory import FAULT
from minifw.codegen.objects import undefined_symbols
from minifw.codegen.target import Target, named
from minifw.system.locks import compiling

fault = ctypes.c_int64()
"""Set to 1 by a kernel in checked mode that tries to reach outside a buffer."""

addresses: dict[str, int] = {}
"""Of the machine code under each symbol, which stays for the life of the process."""

_STACK_PROBE = "__chkstk"
"""Windows grows a stack by a guard page, so LLVM has a frame larger than a page touched in order, by this routine."""


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off to the end of the block. In llvmlite it would leave a lock held, or be lost in a finalizer."""
    handler = signal.getsignal(signal.SIGINT)
    arrived = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, None)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A virtual machine may hide features that its processor's name implies.
    hidden = llvm.get_host_cpu_features().keys() - target.features if target.cpu == named().cpu else ()
    features = ",".join([*(f"+{name}" for name in sorted(target.features)), *(f"-{name}" for name in sorted(hidden))])
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """One engine holds all code. It owns its target machine, so it gets one of its own."""
    llvm.add_symbol(FAULT, ctypes.addressof(fault))
    if sys.platform == "win32":
        llvm.add_symbol(_STACK_PROBE, ctypes.cast(ctypes.windll.ntdll[_STACK_PROBE], ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(named()))


def optimised(function: Function) -> Any:
    """The function's module. Kernels are written as they should run, so the full pipeline would only cost time."""
    module = llvm.parse_assembly(function.text, llvm.create_context())
    module.triple = function.target.triple
    module.data_layout = str(_machine(function.target).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(function.target), llvm.create_pipeline_tuning_options(1)))
    return module


def object_code(function: Function) -> bytes:
    with compiling, _uninterrupted():
        code: bytes = _machine(function.target).emit_object(optimised(function))
    supplied = {FAULT, *(callee.symbol for callee in function.callees)}
    if function.target.is_windows:
        supplied.add(_STACK_PROBE)
    # The linker would accept a call of a missing library routine, and the process would crash there.
    if missing := undefined_symbols(code) - supplied:
        raise RuntimeError(f"kernel {function.symbol} needs {sorted(missing)}, which {function.target.cpu} lacks")
    return code


def assembly(function: Function, full_pipeline: bool = False) -> str:
    """The function's code as an assembler's text. The full pipeline, for a GPU, narrows indices and unrolls loops."""
    with compiling, _uninterrupted():
        machine = _machine(function.target)
        module = optimised(function)
        if full_pipeline:
            passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
            passes.getModulePassManager().run(module, passes)
        return str(machine.emit_assembly(module))


def _cache_key(symbol: str) -> str:
    return f"{symbol}-{llvmlite.__version__}"


def _link(objects: Mapping[str, bytes]) -> None:
    for code in objects.values():
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    addresses.update({symbol: _engine().get_function_address(symbol) for symbol in objects})


def address_of(function: Function) -> int:
    """Compile or load the function and those that it calls."""
    if function.symbol not in addresses:
        for callee in function.callees:
            address_of(callee)
        with compiling, _uninterrupted():
            if function.symbol not in addresses:
                if (code := disk_cache.read(key := _cache_key(function.symbol))) is None:
                    code = object_code(function)
                    disk_cache.write(key, code)
                _link({function.symbol: code})
    return addresses[function.symbol]


def load(symbols: Collection[str]) -> bool:
    """Load functions whose text is not at hand from the cache, with all that they call. It loads all or none."""
    if all(symbol in addresses for symbol in symbols):
        return True
    with compiling, _uninterrupted():
        missing = [symbol for symbol in symbols if symbol not in addresses]
        objects = {symbol: code for symbol in missing if (code := disk_cache.read(_cache_key(symbol)))}
        if len(objects) < len(missing):
            return False
        _link(objects)
    return True
