"""Interval arithmetic, as an array module for definitions: every result that rounding allows, and no other.

Rounding is monotone, so sums of two, quotients and roots of the ends give the ends, and exact inputs give exact
results. Only what a kernel is free to round in its own way widens an interval:

- a product, which a multiply-add does not round, lies between the two nearest numbers;
- a sum of n terms in any order is off by at most n * eps * the sum of their magnitudes (Higham, Accuracy and Stability
  of Numerical Algorithms, chapter 4), and is exact if they are whole and that sum fits the mantissa;
- exp, log and their relatives are off by `SERIES_ULPS`.

Both ends are NaN where the result must be NaN. From -inf to inf stands for anything, NaN included.
"""

from functools import partial, reduce

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

SERIES_ULPS = 4
SERIES = {np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sinh, np.arcsin, np.arccos, np.arctan}
SERIES |= {np.arcsinh, np.arccosh, np.arctanh}
TURNING_SERIES = {np.sin, np.cos, np.tan, np.cosh}
"""Their extremes need not lie at the ends, so they take only exact arguments."""
RISING = {np.add, np.sqrt, np.maximum, np.minimum, np.floor, np.ceil, np.rint, np.sign}
"""In every argument."""


class Undecided(Exception):
    """The definition branches on a value that rounding leaves open."""


class Interval(NDArrayOperatorsMixin):
    def __init__(self, low, high=None):
        self.low = np.asarray(low)
        self.high = np.array(low) if high is None else np.asarray(high)

    shape = property(lambda self: self.low.shape)
    dtype = property(lambda self: self.low.dtype)
    ndim = property(lambda self: self.low.ndim)
    size = property(lambda self: self.low.size)
    T = property(lambda self: self.transpose())

    @property
    def unknown(self):
        return (self.low == -np.inf) & (self.high == np.inf)

    def holds(self, x):
        """For each element, whether it is a possible result."""
        inside = (self.low <= x) & (x <= self.high)
        return inside | self.unknown | (np.isnan(self.low) & np.isnan(x))

    def __array__(self, dtype=None, copy=None):
        if not np.array_equal(self.low, self.high, equal_nan=self.dtype.kind == "f"):
            raise Undecided
        return np.asarray(self.low, dtype)

    def __bool__(self):
        return bool(np.asarray(self))

    def __index__(self):
        return int(np.asarray(self))

    def __len__(self):
        return len(self.low)

    def __getitem__(self, key):
        key = _end("low", key)
        return Interval(self.low[key], self.high[key])

    def __setitem__(self, key, value):
        key = _end("low", key)
        self.low[key] = _end("low", value)
        self.high[key] = _end("high", value)

    def __getattr__(self, name):
        if name in ("item", "tolist", "argmax", "argmin", "all", "any"):
            return getattr(np.asarray(self), name)
        if name in ("reshape", "transpose", "ravel", "copy", "take"):
            return partial(on_both_ends, getattr(np.ndarray, name), self)
        raise AttributeError(name)

    def astype(self, dtype, copy=True):
        if self.dtype.kind == "f" and np.dtype(dtype).kind != "f":
            x = np.asarray(self)
            if np.dtype(dtype).kind != "b" and not (x.astype(dtype) == np.trunc(x)).all():
                raise Undecided  # C does not say what a number becomes that does not fit
            return Interval(x.astype(dtype))
        return Interval(self.low.astype(dtype), self.high.astype(dtype))

    def _extreme(self, function, axis=None, keepdims=False):
        low, high = (function(end, axis, keepdims=keepdims) for end in (self.low, self.high))
        return settled(low, high, self.unknown.any(axis, keepdims=keepdims))

    def max(self, *arguments, **keywords):
        return self._extreme(np.max, *arguments, **keywords)

    def min(self, *arguments, **keywords):
        return self._extreme(np.min, *arguments, **keywords)

    def sum(self, axis=None, dtype=None, keepdims=False):
        if self.dtype.kind != "f":
            return Interval(self.low.sum(axis, dtype, keepdims=keepdims))
        return linear(partial(np.sum, axis=axis, keepdims=keepdims), self.astype(dtype or self.dtype))

    def prod(self, axis=None, dtype=None, keepdims=False):
        exact = np.asarray(np.asarray(self).prod(axis, dtype, keepdims=keepdims))
        if exact.dtype.kind != "f":
            return Interval(exact)
        with np.errstate(all="ignore"):
            scales = np.nan_to_num(abs(np.log2(abs(np.asarray(self, "f8")))), posinf=0).sum(axis, keepdims=keepdims)
        product = widened(exact, exact, ulps=self.size // exact.size)
        return settled(product.low, product.high, scales > -np.finfo(exact.dtype).minexp)  # some order may overflow

    def mean(self, axis=None, dtype=None, keepdims=False):
        total = self.sum(axis, dtype, keepdims)
        mean = total / (self.size // total.size)
        return widened(mean.low, mean.high, ulps=2)  # it may be a product with the rounded 1 / n

    def var(self, axis=None, dtype=None, keepdims=False):
        centred = self - self.mean(axis, dtype, keepdims=True)
        variance = (centred * centred).mean(axis, dtype, keepdims)
        if self.dtype != "f4":
            return variance
        # Kernels take the moments of float32 in one pass, as a difference of two means in float64.
        count = self.size // variance.size
        slack = 2 * count * np.finfo("f8").eps * (magnitudes(self) ** 2).mean(axis, keepdims=keepdims)
        wide = settled(np.maximum(variance.low - slack, 0), variance.high + slack, variance.unknown)
        return wide.astype(variance.dtype)

    def __matmul__(self, other):
        return bilinear(np.matmul, self, other)

    def __pow__(self, exponent):
        return np.power(self, exponent)

    def __array_ufunc__(self, ufunc, method, *given, out=None):
        assert method == "__call__", f"{ufunc.__name__}.{method} has no interval"
        result = _apply(ufunc, given)
        if out:
            out[0][...] = result
        return out[0] if out else result


def _end(which, x):
    """One end of each interval in `x`, however it is nested."""
    if type(x) in (list, tuple):
        return type(x)(_end(which, item) for item in x)
    return getattr(x, which) if isinstance(x, Interval) else x


def on_both_ends(function, *arguments, **keywords):
    """For functions that only move or choose elements."""
    return Interval(*(function(*_end(which, arguments), **keywords) for which in ("low", "high")))


def settled(low, high, unknown=False):
    """Where only one end is NaN, the result may be anything."""
    if np.asarray(low).dtype.kind != "f":
        return Interval(low, high)
    unknown = unknown | (np.isnan(low) != np.isnan(high))
    return Interval(np.where(unknown, -np.inf, low), np.where(unknown, np.inf, high))


def widened(low, high, ulps):
    """Zeros and infinities stay. So a result near the limits of its type must already reach them."""
    limits = np.finfo(low.dtype)
    ends = []
    for end, sign in ((low, -1), (high, 1)):
        slack = ulps * (abs(end) * limits.eps + limits.smallest_subnormal)
        moved = np.where(np.isinf(end) | (end == 0), end, end + sign * slack.astype(end.dtype))
        ends.append(np.where(end > 0, np.maximum(moved, 0), np.minimum(moved, 0)) if end.size else end)
    return settled(*ends)


def _hull(corners, unknown=False):
    nans = [np.isnan(corner) for corner in corners]
    some_nans = reduce(np.logical_or, nans) & ~reduce(np.logical_and, nans)
    return settled(reduce(np.minimum, corners), reduce(np.maximum, corners), unknown | some_nans)


def _corners(function, a, b):
    return [function(p, q) for p in (a.low, a.high) for q in (b.low, b.high)]


def _bracket(p, q):
    """The numbers on either side of p * q."""
    rounded = p * q
    if rounded.dtype == "f4":
        exact = p.astype("f8") * q
        too_high, too_low = rounded > exact, rounded < exact
    else:
        is_scaling = (abs(np.frexp(p)[0]) == 0.5) | (abs(np.frexp(q)[0]) == 0.5)
        is_exact = (is_scaling & np.isfinite(rounded)) | (p == 0) | (q == 0) | np.isinf(p) | np.isinf(q)
        is_exact |= (p % 1 == 0) & (q % 1 == 0) & (abs(rounded) < 2.0**53)
        too_high = ~is_exact & ((rounded != 0) | np.signbit(rounded))
        too_low = ~is_exact & ((rounded != 0) | ~np.signbit(rounded))
    below = np.where(too_high, np.nextafter(rounded, -np.inf), rounded)
    return below, np.where(too_low, np.nextafter(rounded, np.inf), rounded)


def _multiply(a, b):
    if a is b:
        a = _absolute(a)
        return Interval(_bracket(a.low, a.low)[0], _bracket(a.high, a.high)[1])
    zero_times_inf = (_spans_zero(a) & _reaches_inf(b)) | (_spans_zero(b) & _reaches_inf(a))
    return _hull([end for ends in _corners(_bracket, a, b) for end in ends], zero_times_inf)


def _spans_zero(x):
    return (x.low <= 0) & (x.high >= 0) & (x.low < x.high)


def _reaches_inf(x):
    return np.isinf(x.low) | np.isinf(x.high)


def _absolute(x):
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0) + 0, np.maximum(abs(x.low), abs(x.high)))


def _series(corners, dtype, ulps, unknown=False):
    """From results in float64. Near the limits of the type, a kernel may overflow or underflow a little early."""
    exact = _hull(corners, unknown)
    limits = np.finfo(dtype)
    margin = np.nan_to_num(ulps * float(limits.eps), nan=0, posinf=0)
    ends = []
    for end, sign in ((exact.low, -1), (exact.high, 1)):
        moved = end * (1 + sign * np.sign(end) * margin) + sign * SERIES_ULPS * float(limits.smallest_subnormal)
        ends.append(np.where(end >= 0, np.maximum(moved, 0), np.minimum(moved, 0)).astype(dtype))
    return settled(*ends, exact.unknown)


def _power(x, exponent):
    """A kernel takes exp(exponent * log(x)), which magnifies the logarithm's rounding, or multiplies repeatedly."""
    wide, power = x.astype("f8"), Interval(np.asarray(exponent, "f8"))
    corners = _corners(np.power, wide, power)
    magnification = reduce(np.fmax, (np.nan_to_num(abs(np.log(abs(y))), posinf=0) for y in corners))
    return _series(corners, x.dtype, SERIES_ULPS * (1 + magnification) + abs(power.low), _spans_zero(x))


def _apply(ufunc, given):
    kinds = [type(x) if type(x) in (int, float) else np.result_type(getattr(x, "dtype", x)) for x in given]
    *types, result_type = ufunc.resolve_dtypes((*kinds, None))
    if types[0].kind != "f":
        return Interval(ufunc(*(x if np.isscalar(x) else np.asarray(x) for x in given)))
    xs = [_converted(x, dtype) for x, dtype in zip(given, types, strict=True)]
    if result_type.kind == "b":
        return _compare(ufunc, xs)
    result = _of_floats(ufunc, *xs)
    return settled(result.low, result.high, reduce(np.logical_or, (x.unknown for x in xs)))


def _converted(x, dtype):
    if not isinstance(x, Interval):
        return Interval(np.asarray(x, dtype))
    return x if x.dtype == dtype else x.astype(dtype)


def _compare(ufunc, xs):
    if ufunc in (np.less, np.less_equal, np.greater, np.greater_equal):
        first, *others = _corners(ufunc, *xs)
        if any((first != other).any() for other in others):
            raise Undecided
        return Interval(first)
    if ufunc is np.isnan and not xs[0].unknown.any():
        return Interval(np.isnan(xs[0].low))
    return Interval(ufunc(*map(np.asarray, xs)))


def _of_floats(ufunc, a, b=None):
    if ufunc in RISING:
        result = on_both_ends(ufunc, *([a] if b is None else [a, b]))
        return settled(result.low, result.high)
    if ufunc in SERIES:
        return _series([ufunc(end.astype("f8")) for end in (a.low, a.high)], a.dtype, SERIES_ULPS)
    if ufunc in TURNING_SERIES:
        return _series([ufunc(np.asarray(a, "f8"))], a.dtype, SERIES_ULPS)
    if ufunc is np.fmod:
        return Interval(np.fmod(np.asarray(a), np.asarray(b)))
    if ufunc is np.negative:
        return Interval(-a.high, -a.low)
    if ufunc is np.subtract:
        return a + -b
    if ufunc is np.divide:
        return _hull(_corners(np.divide, a, b), _spans_zero(b))
    if ufunc is np.absolute:
        return _absolute(a)
    return {np.multiply: _multiply, np.power: _power}[ufunc](a, b)


def magnitudes(x):
    """Of the finite ends, in float64."""
    return np.maximum(*(np.where(np.isfinite(end), abs(end), 0) for end in (x.low, x.high))).astype("f8")


def is_whole(x):
    return np.array_equal(x.low, x.high, equal_nan=True) and np.array_equal(x.low, np.round(x.low), equal_nan=True)


def _summed(low, high, magnitude, roundings, dtype, whole, extra=0):
    limits = np.finfo(dtype)
    slack = roundings * (magnitude * float(limits.eps) + (magnitude > 0) * float(limits.smallest_subnormal))
    slack = np.where(whole & (magnitude <= 2.0**limits.nmant), 0, slack) + extra
    may_overflow = ~(magnitude + slack <= limits.max)
    return settled((low - slack).astype(dtype), (high + slack).astype(dtype), may_overflow)


def linear(function, x):
    """`function` adds up some of the elements of x for each of its results."""
    low, high = (function(end.astype("f8")) for end in (x.low, x.high))
    roundings = np.maximum(function((magnitudes(x) > 0).astype("f8")) - 1, 0)
    total = _summed(low, high, function(magnitudes(x)), roundings, x.dtype, is_whole(x))
    has_one_sign = not (x.low < 0).any()
    return Interval(np.where(total.unknown, total.low, np.maximum(total.low, 0)), total.high) if has_one_sign else total


def bilinear(function, a, b, extra=0):
    """`function` adds up products of an element of a and one of b. `extra` is a further allowance."""
    exact = function(np.asarray(a, "f8"), np.asarray(b, "f8"))
    terms = function(np.ones(a.shape, "f4"), np.ones(b.shape, "f4"))
    magnitude = function(magnitudes(a), magnitudes(b))
    return _summed(exact, exact, magnitude, terms, a.dtype, is_whole(a) and is_whole(b), extra)
