"""Random inputs and comparisons."""

import ml_dtypes
import numpy as np

bf16, f16, f32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)

# Relative RMS error of a result that passes through up to three roundings. One rounding to bf16
# costs 1.7e-3. A product in tf32 costs 3e-4, so the f32 limit also shows that none is used.
RMS_LIMIT = {bf16: 5e-3, f16: 7e-4, f32: 1e-5}


def normal(rng, shape, dtype, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def assert_close(actual, expected, limit):
    """The relative RMS error is within `limit`, and what the definition makes zero is exactly zero."""
    assert actual.shape == expected.shape
    actual = actual.astype(np.float64)
    assert np.isfinite(actual).all(), f"not finite at {np.argwhere(~np.isfinite(actual))[:4].tolist()}"
    assert not actual[~expected.any(axis=-1)].any(), "rows that should be zero are not"
    if expected.any():
        difference = np.abs(actual - expected)
        error = np.linalg.norm(difference) / np.linalg.norm(expected)
        worst = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
        assert error <= limit, f"error {error:.2e}; {worst} is {actual[worst]}, not {expected[worst]}"


def assert_close_but_for_nan(actual, expected):
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(np.nan_to_num(actual.astype(np.float64)), np.nan_to_num(expected), RMS_LIMIT[actual.dtype])


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{other.itemsize}"))
