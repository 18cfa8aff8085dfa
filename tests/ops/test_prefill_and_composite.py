import torch
from hypothesis import given
from hypothesis import strategies as st
from op_oracle import MEMORY_FORMATS, assert_near, in_format, random, restart

from fastfill import ops
from fastfill.ops.composite import composite
from fastfill.ops.prefill import prefill

HOLES = st.sampled_from(["none", "all", "specks", "most", "soft"])


def hole_of(kind, n, h, w):
    field = random(n, 1, h, w)
    return (
        field.sigmoid() if kind == "soft" else (field < {"none": -9, "all": 9, "specks": -1, "most": 2.5}[kind]).float()
    )


def check(op, args, device, memory_format):
    with ops.use_backend("reference"):
        expected = op(*(a.double() if torch.is_tensor(a) else a for a in args))
    with ops.use_backend("fused"):
        assert_near(op(*(in_format(a.to(device), memory_format) if torch.is_tensor(a) else a for a in args)), expected)


@given(
    n=st.integers(0, 2),
    cells=st.tuples(*[st.integers(1, 11)] * 2),
    levels=st.integers(1, 4),
    hole=HOLES,
    memory_format=MEMORY_FORMATS,
)
def test_prefill_matches_the_reference(device, n, cells, levels, hole, memory_format):
    restart()
    size = [side << levels for side in cells]
    check(prefill, [random(n, 3, *size), hole_of(hole, n, *size), levels], device, memory_format)


@given(
    sides=st.tuples(*[st.integers(1, 20)] * 4),
    corner=st.tuples(*[st.integers(0, 19)] * 2),
    patch=st.integers(1, 2),
    terms=st.tuples(st.booleans(), st.booleans()),
    hole=HOLES,
    memory_format=MEMORY_FORMATS,
)
def test_composite_matches_the_reference(device, sides, corner, patch, terms, hole, memory_format):
    restart()
    h, w, rows, columns = sides
    coarse = random(2, 3, rows * patch, columns * patch) if terms[0] else None
    guess = random(2, 3, h + 2, w + 1) if terms[1] else None
    tensors = random(2, 3, h, w), hole_of(hole, 2, h, w), random(2, 3 * patch**2, rows, columns), coarse, guess
    check(composite, [*tensors, patch, corner[0] % h, corner[1] % w], device, memory_format)
