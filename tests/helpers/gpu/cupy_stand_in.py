"""A strict stand-in for CuPy 14 with two GPUs. It computes with NumPy, and refuses what CuPy refuses.

That is: NumPy arrays and lists as operands, implicit conversion, arrays of another GPU, strings, and the functions
and keywords that CuPy lacks. An index that CuPy would silently wrap around fails the test.
Streams and memory are in `cuda_stand_in`, and kernels and cuBLAS in `gpu_emulator`.
"""

import operator

import numpy as np
import pytest

from helpers.gpu import cuda_stand_in as cuda
from helpers.gpu import gpu_emulator  # noqa: F401, it gives `cuda` its kernels

FROM_HOST = "arange array asarray ascontiguousarray empty eye full linspace ones zeros"
ON_DEVICE = """
    abs absolute add all allclose amax amin any argmax argmin argpartition argsort around array_equal array_split
    atleast_1d bincount bitwise_and bitwise_or bitwise_xor broadcast_arrays broadcast_to ceil clip concatenate copy
    copysign cos cosh count_nonzero cumprod cumsum diff divide dot einsum empty_like equal exp exp2 expand_dims expm1
    flatnonzero flip floor floor_divide fmax fmin fmod full_like greater greater_equal invert isclose isfinite isinf
    isnan left_shift less less_equal log log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul max
    maximum mean min minimum mod moveaxis multiply nan_to_num negative nonzero not_equal ones_like outer pad power prod
    put_along_axis ravel reciprocal remainder repeat reshape right_shift rint roll round searchsorted sign signbit sin
    sinh sort split sqrt square squeeze stack std subtract sum swapaxes take take_along_axis tanh tensordot tile
    transpose true_divide trunc unique var where zeros_like
    arccos arccosh arcsin arcsinh arctan arctanh tan
"""
AS_IN_NUMPY = """
    bool_ broadcast_shapes dtype finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 nan newaxis pi
    result_type uint8 uint16 uint32 uint64
"""
METHODS = """
    all any argmax argmin argsort astype clip copy cumsum dot fill flatten max mean min nonzero prod ravel repeat
    reshape round squeeze std sum swapaxes take transpose var view
"""
ATTRIBUTES = "dtype flags item itemsize nbytes ndim shape size strides tobytes tolist"
MISSING_KEYWORDS = {"correction", "device", "initial", "like", "stable", "where"}
TAKE_SEQUENCES = {"concatenate", "einsum", "stack"}
WAITING = {"__bool__", "__float__", "__int__", "flatnonzero", "nonzero", "unique"}


def _to_host(value, from_anywhere=False):
    """An argument, with our arrays as the NumPy arrays behind them."""
    if type(value) in (list, tuple):
        return type(value)(_to_host(item, from_anywhere) for item in value)
    if isinstance(value, np.ndarray) and not from_anywhere:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(value, ndarray):
        return value
    if value.device.id != cuda.current_gpu() and not from_anywhere:
        raise ValueError(f"the array is on GPU {value.device.id}, but the current one is {cuda.current_gpu()}")
    return value._host


def _to_device(result):
    """A result, with arrays and NumPy's scalars as our arrays."""
    if isinstance(result, list | tuple):
        return tuple(map(_to_device, result))
    return _holding(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def _call(name, function, args, kwargs):
    if missing := kwargs.keys() & (MISSING_KEYWORDS | ({"mode"} if name == "take" else set())):
        raise TypeError(f"{name}() got an unexpected keyword argument {missing.pop()!r}")
    cuda.wait() if name in WAITING else cuda.outside_capture("an array operation, which allocates")
    try:
        with np.errstate(all="ignore"):
            result = _to_device(function(*_to_host(args), **{key: _to_host(value) for key, value in kwargs.items()}))
    except IndexError as problem:
        if "take" in name and "out of bounds" in str(problem):
            pytest.fail(f"CuPy would wrap this index around: {problem}")
        raise
    source = args[0] if args else None
    if isinstance(source, ndarray) and isinstance(result, ndarray) and np.may_share_memory(source._host, result._host):
        result.base = source if source.base is None else source.base
    return result


def _operands(args):
    if any(isinstance(argument, list | tuple) for argument in args):
        raise TypeError("Unsupported type <class 'list'>")
    return args


def _holding(host):
    """The array of ours that is `host`. New memory is aligned as CuPy's is."""
    if host.dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    if host.base is None and host.flags.c_contiguous and host.size and host.ctypes.data % 256:
        given, host = host, cuda.aligned_bytes(host.nbytes).view(host.dtype).reshape(host.shape)
        host[...] = given
    array = object.__new__(ndarray)
    array._host, array.device = host, cuda.Device(cuda.current_gpu())
    return array


def from_dlpack(array):
    _, number = array.__dlpack_device__()
    if number != cuda.current_gpu():
        raise RuntimeError("the array is on a different device")
    return _holding(_to_host(array.__dlpack__(stream=cuda.get_current_stream().ptr or 1))[...])


class _Viewed:
    def __init__(self, memptr, shape, dtype, strides):
        self.memptr = memptr
        layout = {"shape": shape, "typestr": np.dtype(dtype).str, "strides": strides}
        self.__array_interface__ = layout | {"version": 3, "data": (memptr.ptr, False)}


class ndarray:
    __array_ufunc__ = None  # so that NumPy's operators hand over to ours
    base = None  # of a view, the array that owns its memory

    def __init__(self, shape, dtype, memptr, strides=None):
        self._host, self.device = np.asarray(_Viewed(memptr, shape, dtype, strides)), cuda.Device(memptr.device_id)
        low, high = np.lib.array_utils.byte_bounds(self._host)
        assert not self._host.size or memptr.mem.ptr <= low <= high <= memptr.mem.ptr + memptr.mem.size

    @property
    def data(self):
        owner = self._host
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        start, end = np.lib.array_utils.byte_bounds(owner)
        if owner.base is None:
            cuda.register(owner, start, end - start, self.device.id)
        return cuda.MemoryPointer(
            cuda.UnownedMemory(start, end - start, owner, self.device.id), self._host.ctypes.data - start
        )

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None):
        """The stand-in's capsule is the array itself, so NumPy refuses it, as it does a GPU's."""
        return self

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def get(self, order="C"):
        cuda.wait()
        return self._host.copy(order)

    def __getattr__(self, name):
        if name in ATTRIBUTES.split():
            if name in ("item", "tobytes", "tolist"):
                cuda.wait()
            return getattr(self._host, name)
        if name in METHODS.split():
            return lambda *args, **kwargs: _call(name, getattr(np.ndarray, name), (self, *args), kwargs)
        raise AttributeError(f"CuPy's ndarray has no attribute {name!r}")

    @property
    def T(self):
        return self.transpose()

    def _index(self, function, index, *rest):
        parts = _to_host(index if isinstance(index, tuple) else (index,), from_anywhere=True)
        gathers = any(isinstance(part, list | np.ndarray) for part in parts)
        return _call("take" if gathers else "slice", lambda x, *rest: function(x, parts, *rest), (self, *rest), {})

    def __getitem__(self, index):
        return self._index(operator.getitem, index)

    def __setitem__(self, index, value):
        self._index(operator.setitem, index, *_operands([value]))

    def __iter__(self):
        return (self[i] for i in range(len(self)))


def _method(name):
    def apply(self, *others):
        return _call(name, getattr(np.ndarray, name), _operands((self, *others)), {})

    return apply


_ARITHMETIC = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_OTHER_OPERATORS = "abs bool eq float ge gt int invert le len lt ne neg pos"
for _name in [side + name for name in _ARITHMETIC.split() for side in ("", "r", "i")] + _OTHER_OPERATORS.split():
    if _name != "imatmul":
        setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))


class _Function:
    def __init__(self, name):
        self.name, self.function = name, getattr(np, name)

    def __call__(self, *args, **kwargs):
        if self.name in ("array", "asarray"):
            return self._transfer(*args, **kwargs)
        if isinstance(self.function, np.ufunc) or self.name == "where":
            _operands(args)
        elif self.name not in {*FROM_HOST.split(), *TAKE_SEQUENCES} and not isinstance(args[0], ndarray):
            raise TypeError(f"{self.name}() needs a CuPy array; got {type(args[0]).__name__}")
        return _call(self.name, self.function, args, kwargs)

    def _transfer(self, source, dtype=None, *, blocking=False, **kwargs):
        here = isinstance(source, ndarray) and source.device.id == cuda.current_gpu()
        cuda.wait() if blocking else cuda.outside_capture("a transfer")
        host = (self.function if here else np.array)(_to_host(source, from_anywhere=True), dtype, **kwargs)
        return source if here and host is source._host else _holding(host)

    def at(self, target, index, values):
        if self.name not in ("add", "maximum", "minimum") or target.dtype.itemsize < 4 or target.dtype == "i8":
            raise NotImplementedError(f"`{self.name}.at` is not supported for {target.dtype}")
        target._index(self.function.at, index, values)


def __getattr__(name):
    if name in AS_IN_NUMPY.split():
        return getattr(np, name)
    if name in f"{FROM_HOST} {ON_DEVICE}".split():
        return _Function(name)
    raise AttributeError(f"module 'cupy' has no attribute {name!r}, or its stand-in does not list it")
