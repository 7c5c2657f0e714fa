"""`ops.conv2d` against float64."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import cutile as ct
from tests.ops.running import run
from tests.support.yardstick import assert_rounded, random, wide


def reference(x, w, stride=1, padding=0, dilation=1, groups=1):
    if groups > 1:
        pairs = zip(np.split(x, groups, 3), np.split(w, groups), strict=True)
        return np.concatenate([reference(*pair, stride, padding, dilation) for pair in pairs], 3)
    stride, padding, dilation = (np.broadcast_to(option, 2) for option in (stride, padding, dilation))
    padded = np.pad(x, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])
    windows = sliding_window_view(padded, dilation * (np.array(w.shape[1:3]) - 1) + 1, axis=(1, 2))
    taps = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return np.einsum("bhwcrs,nrsc->bhwn", taps, w, optimize=True)


def check(backend, x, w, bias=None, **options):
    out, bias = run(backend, ct.ops.conv2d, x, w, bias=bias, **options), 0 if bias is None else wide(bias)
    assert out.dtype == x.dtype
    x, w = wide(x), wide(w)
    assert_rounded(out, reference(x, w, **options) + bias, 2**-19 * (reference(abs(x), abs(w), **options) + abs(bias)))


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((3, 9, 11, 64), (72, 3, 3), {"padding": 1}),
        ((2, 14, 13, 72), (136, 3, 2), {"stride": (2, 1), "padding": (3, 0), "dilation": (2, 3)}),
        ((2, 20, 20, 3), (64, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 7, 7, 21), (5, 1, 1), {"stride": 3}),
    ],
    ids=["same", "uneven", "stem", "pointwise"],
)
def test_strides_paddings_and_dilations(backend, image, filters, options):
    check(backend, random(*image), random(*filters, image[3], seed=1), **options)


@pytest.mark.parametrize(("side", "channels", "stride"), [(5, 24, 2), (3, 1024, 1)], ids=["whole", "streamed"])
def test_a_large_batch_is_tiled_by_image(backend, side, channels, stride):
    x, w = random(250, side, side, channels), random(40, 3, 3, channels, seed=1)
    check(backend, x, w, stride=stride, padding=1)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(72, 1, 1), (5, 1, 3), (6, 4, 4), (1, 24, 40), (3, 8, 8), (3, 24, 40)]
)
def test_groups_and_bias(backend, groups, inputs, outputs):
    x, w = random(2, 9, 19, groups * inputs), random(groups * outputs, 3, 3, inputs, seed=1)
    check(backend, x, w, random(groups * outputs, seed=2), groups=groups, padding=1, stride=(2, 1))


def test_same_padding_puts_an_odd_row_last():
    x, w = random(1, 6, 7, 4, dtype=np.float64), random(3, 2, 4, 4, dtype=np.float64)
    expected = reference(np.pad(x, [(0, 0), (0, 1), (4, 5), (0, 0)]), w, dilation=(1, 3))
    np.testing.assert_allclose(ct.ops.conv2d(x, w, padding="same", dilation=(1, 3)), expected, atol=1e-12)
    np.testing.assert_allclose(ct.ops.conv2d(x, w, padding="valid"), reference(x, w), atol=1e-12)


def test_float32_with_channels_first_in_memory(backend):
    x, w = (random(*shape, dtype=np.float32).transpose(0, 2, 3, 1) for shape in [(2, 17, 6, 5), (9, 17, 3, 3)])
    check(backend, x, w, padding=2)


@pytest.mark.parametrize(("batch", "channels", "outputs"), [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_empty_axes(batch, channels, outputs):
    out = ct.ops.conv2d(random(batch, 5, 5, channels), random(outputs, 3, 3, channels))
    assert out.shape == (batch, 3, 3, outputs) and out.dtype == ml_dtypes.bfloat16 and not out.any()


@pytest.mark.parametrize(
    ("filters", "options", "message"),
    [
        ((4, 8, 3, 3), {}, "channels to be last"),
        ((4, 3, 3, 8), {"dilation": 3}, "larger than the padded image"),
        ((4, 3, 3, 8), {"stride": 0}, "stride is 0"),
        ((4, 3, 3, 8), {"padding": "same", "stride": 2}, "padding is 'same' and stride is 2"),
        ((4, 3, 3, 8), {"groups": 2}, "in / groups"),
        ((3, 3, 3, 4), {"groups": 2}, "as many filters"),
        ((4, 3, 3, 8), {"groups": 0}, "groups is 0"),
        ((4, 3, 3, 8), {"bias": random(8)}, "one bias for each filter"),
    ],
)
def test_refusals(filters, options, message):
    with pytest.raises(ct.TileError, match=message):
        ct.ops.conv2d(random(1, 5, 5, 8), random(*filters), **options)
