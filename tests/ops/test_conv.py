import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from op_oracle import (
    ACTIVATIONS,
    CHANNELS,
    MEMORY_FORMATS,
    TERMS,
    assert_matches,
    assert_near,
    random,
    restart,
    terms_for,
)

from fastfill import ops

SIDES = st.integers(2, 21)
RESAMPLING = [{}, {"up": 2}, {"down": 2}]


def check_layer(device, n, cin, cout, h, w, k, options, styles=None, terms=(), memory_format="channels-last"):
    restart()
    tensors = {"x": random(n, cin, h, w), "weight": random(cout, cin, k, k)}
    if styles:
        tensors["styles"] = 1 + 0.3 * (random(n, cin) if styles == "channel" else random(n, cin, h, w))
    layer = partial(ops.conv2d, weight_gain=1 / math.sqrt(cin * k * k), **options)
    with ops.use_backend("reference"):
        tensors |= terms_for(terms, layer(**tensors).shape)
    assert_matches(layer, tensors, device, memory_format)


@given(
    shape=st.tuples(st.integers(1, 3), CHANNELS, CHANNELS, SIDES, SIDES, st.sampled_from([3, 3, 3, 1, 5])),
    resampling=st.sampled_from(RESAMPLING),
    styles=st.sampled_from([None, "channel", "spatial"]),
    demodulate=st.booleans(),
    act=ACTIVATIONS,
    terms=TERMS,
    memory_format=MEMORY_FORMATS,
)
def test_layers_match_the_reference(device, shape, resampling, styles, demodulate, act, terms, memory_format):
    assume(not demodulate or shape[1] > 1)  # demodulation cancels a lone style, whose gradient is then rounding alone
    check_layer(device, *shape, {**resampling, "demodulate": demodulate, "act": act}, styles, terms, memory_format)


@given(
    shape=st.tuples(st.integers(1, 2), CHANNELS, CHANNELS, SIDES, SIDES, st.sampled_from([1, 2, 3, 3, 4, 7])),
    stride=st.integers(1, 4),
    dilation=st.sampled_from([1, 1, 2, 3]),
    padding=st.integers(0, 5),
    memory_format=MEMORY_FORMATS,
)
def test_any_geometry_matches_the_reference(device, shape, stride, dilation, padding, memory_format):
    assume(min(shape[3:5]) + 2 * padding > dilation * (shape[5] - 1))
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    check_layer(device, *shape, options, "channel", {"bias"}, memory_format)


@pytest.mark.parametrize("resampling", RESAMPLING, ids=["same", "up", "down"])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 40, 36, 45, 51, 3),
        (1, 100, 90, 23, 18, 3),
        (2, 130, 150, 7, 6, 3),
        (1, 420, 430, 5, 3, 1),
        (1, 9, 5, 70, 90, 1),
    ],
    ids=["many blocks", "streamed weights", "few tiles", "wide", "long"],
)
def test_each_way_of_blocking(device, shape, resampling):
    check_layer(device, *shape, {**resampling, "demodulate": True}, "spatial", {"noise", "bias"})


@given(
    shape=st.tuples(st.integers(1, 3), CHANNELS, st.integers(1, 130), st.integers(3, 7), st.integers(3, 70)),
    k=st.integers(1, 3),
    styles=st.sampled_from([None, "channel"]),
    act=ACTIVATIONS,
    terms=TERMS,
    memory_format=MEMORY_FORMATS,
)
def test_filters_over_patches_that_do_not_overlap(device, shape, k, styles, act, terms, memory_format):
    check_layer(device, *shape, k, {"stride": k, "padding": 0, "act": act}, styles, terms, memory_format)


def test_a_part_of_a_map_of_styles_is_demodulated_like_the_whole(device):
    x, styles, weight = (t.to(device) for t in (random(2, 5, 12, 9), random(2, 5, 12, 9), random(6, 5, 3, 3)))
    part = ops.conv2d(x[:, :, :6], weight, styles=styles[:, :, :6], demodulate=styles)
    assert_near(part[:, :, :5], ops.conv2d(x, weight, styles=styles, demodulate=True)[:, :, :5].cpu())
    with pytest.raises(ValueError, match="demodulate must be"):
        ops.conv2d(x, weight, styles=styles, demodulate=styles[:, :2])


@given(
    shape=st.tuples(st.integers(1, 3), CHANNELS, CHANNELS, st.integers(21, 60), st.integers(1, 40)),
    styles=st.booleans(),
    act=ACTIVATIONS,
    terms=TERMS,
    threads=st.integers(1, 3),
)
def test_upsampling_of_images_tall_enough_for_slabs(device, shape, styles, act, terms, threads):
    restart()
    n, cin, cout, h, w = shape
    tensors = {"x": random(n, cin, h, w), "weight": random(cout, cin, 3, 3)} | terms_for(terms, (n, cout, 2 * h, 2 * w))
    tensors |= {"styles": random(n, cin, h, w)} if styles else {}
    layer, before = partial(ops.conv2d, up=2, demodulate=True, act=act), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual = layer(**{name: t.to(device) for name, t in tensors.items()})
    finally:
        torch.set_num_threads(before)
    with ops.use_backend("reference"):
        assert_near(actual, layer(**{name: t.double() for name, t in tensors.items()}))


@pytest.mark.parametrize(("dilation", "padding"), [(2, 2), (3, 0), (4, 8), (5, 5)])
def test_dilation_in_layers_wide_enough_for_winograd(device, dilation, padding):
    options = {"dilation": dilation, "padding": padding, "demodulate": True}
    check_layer(device, 2, 48, 50, 23, 19, 3, options, "spatial", {"noise", "bias", "add", "skip"})


@pytest.mark.parametrize("up", [1, 2])
def test_modulation_equals_a_weight_per_sample(device, up):
    restart()
    x, weight, styles, bias = random(2, 5, 9, 7), random(6, 5, 3, 3), random(2, 5), random(6)
    noise, expected = random(9 * up, 7 * up), []
    for image, style in zip(x.double(), styles.double(), strict=True):
        own = weight * style[:, None, None]
        own = own / (own.square().sum((1, 2, 3), keepdim=True) + 1e-8).sqrt()
        if up == 1:
            y = F.conv2d(image, own, padding=1)
        else:
            taps = torch.tensor([1, 3, 3, 1]).double() / 4
            y = F.conv_transpose2d(image, own.transpose(0, 1), stride=2)
            y = F.conv2d(y[:, None], taps.outer(taps)[None, None], padding=1)[:, 0]
        expected.append(math.sqrt(2) * F.leaky_relu(y + noise + bias[:, None, None], 0.2))
    x, weight, styles, noise, bias = (t.to(device) for t in (x, weight, styles, noise, bias))
    with ops.use_backend("fused"):
        actual = ops.modulated_conv2d(x, weight, styles, up=up, noise=noise, bias=bias, activate=True)
    assert_near(actual, torch.stack(expected))


@pytest.mark.parametrize("k", [1, 3])
def test_every_kind_of_change_to_a_weight_is_noticed(device, k):
    layer, x = torch.nn.Conv2d(20, 24, k, padding=k // 2, bias=False, device=device), random(1, 20, 24, 24).to(device)

    def step():
        layer.weight.grad = torch.ones_like(layer.weight)
        torch.optim.Adam(layer.parameters(), 0.1, fused=True).step()

    changes = [
        lambda: None,
        step,
        lambda: layer.load_state_dict({"weight": random(24, 20, k, k)}),
        lambda: layer.weight.data[23, 19, -1, -1].add_(5),
        lambda: layer.weight.data.neg_(),
        lambda: layer.weight.data.copy_(layer.weight.data.flip(0)),
    ]
    for change in changes:
        change()
        with torch.no_grad():
            assert_near(ops.conv2d(x, layer.weight), layer(x).cpu())
            assert_near(ops.conv2d(x, layer.weight, weight_gain=2), 2 * layer(x).cpu())


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize(("k", "up"), [(1, 1), (3, 1), (3, 2)])
def test_results_too_large_for_the_cache(device, width, k, up):
    x, weight = random(1, 8, 260 // up, 262 // up), random(width, 8, k, k)
    with ops.use_backend("reference"):
        expected = ops.conv2d(x, weight, up=up, act=ops.LRELU)
    actual = ops.conv2d(x.to(device), weight.to(device), up=up, act=ops.LRELU)
    assert_near(ops.cat([actual, actual[:, :16]]), torch.cat([expected, expected[:, :16]], 1))


def test_an_empty_batch(device):
    check_layer(device, 0, 4, 5, 8, 8, 3, {"up": 2, "demodulate": True, "act": ops.LRELU}, "channel", {"bias"})


def test_threads_can_share_a_weight():
    weight, images = random(32, 32, 3, 3), [random(1, 32, 10 + i, 30) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(images, pool.map(lambda x: ops.conv2d(x, weight), images), strict=True):
            assert_near(y, F.conv2d(x, weight, padding=1))
