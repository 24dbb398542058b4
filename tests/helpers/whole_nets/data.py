"""Arrays that are hard on floating-point arithmetic."""

import numpy as np

MASKS = (-1e30, -np.inf)
OUTLIERS = (np.nan, np.inf, -np.inf, -9999, 1e10, -3.4e38)


def normal(rng, shape):
    return rng.standard_normal(shape)


def whole(rng, shape):
    """Many ties, and sums that are exact."""
    return rng.integers(-2, 3, shape).astype("f8")


def tied(rng, shape):
    """A few values, whose products are not exact."""
    return rng.choice(rng.standard_normal(3), shape)


def offset(rng, shape):
    """Differences cancel most digits."""
    return rng.standard_normal(shape) + rng.choice([100, -2345.678])


def masked(rng, shape):
    """Some elements are masked, and so is the whole of the last row."""
    hidden = np.array(rng.random(shape) < 0.3)
    hidden[(-1,) * (hidden.ndim - 1)] = True
    return np.where(hidden, rng.choice(MASKS), rng.standard_normal(shape))


def with_outliers(rng, shape):
    x = np.array(rng.standard_normal(shape))
    if x.size:
        x.flat[rng.integers(x.size, size=2)] = rng.choice(OUTLIERS)
    return x


def scattered(rng, shape):
    """Magnitudes from subnormal numbers to those whose squares overflow, and zeros of both signs."""
    return rng.standard_normal(shape) * rng.choice([0, 1e-42, 1e-20, 1e-6, 1, 1, 30, 1e20], shape)


STYLES = (normal, normal, whole, tied, offset, masked, with_outliers, scattered)
