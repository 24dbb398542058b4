"""Where the inputs of an executable come in, so that its graphs see the same addresses from run to run."""

from typing import Any

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu, Placed
from minifw.backends.values import Form, Value
from minifw.system.devices import CPU


class Inlet:
    """A value from the CPU, or one that is fed for every run, is copied to a fixed place."""

    def __init__(self, gpu: Gpu, form: Form) -> None:
        self._gpu = gpu
        self._nbytes = form.type.nbytes
        self._on_host = form.device == CPU
        self._place: Any = None
        self._last_serial = -1
        self._last_address = 0
        self._moves = 0

    def address(self, value: Value) -> int:
        if type(value) is Placed:  # the memory pool gives results the same few addresses in turn
            return value.address
        if not self._on_host and value.address == self._last_address:  # such as a table whose rows were updated
            return value.address
        is_new = value.serial != self._last_serial
        self._last_address = value.address
        self._moves += is_new
        if self._nbytes and (self._on_host or self._moves > tuning.GPU_MOVES):
            if self._place is None:
                self._place = self._gpu.cuda.alloc(self._nbytes)
            if is_new:
                source = self._gpu.xp.asarray(value.data.ravel("K")) if self._on_host else value.data
                self._place.copy_from_device_async(source.data, self._nbytes)
        self._last_serial = value.serial
        return value.address if self._place is None else int(self._place.ptr)
