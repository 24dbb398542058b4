"""Memory, threads and tuned kernels for each kind of device."""

from functools import cache

from minifw.backends.cpu import CpuBackend
from minifw.planner.backend import Backend
from minifw.proto.devices import CPU, Device


@cache
def backend_for(device: Device) -> Backend:
    if device == CPU:
        return CpuBackend()
    from minifw.backends.cuda import CudaBackend

    return CudaBackend(device, backend_for)
