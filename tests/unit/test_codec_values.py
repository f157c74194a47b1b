"""What each codec does to values, and what it costs, with both of its ends in one process."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from parallel_core import nested
from parallel_core.comm.codecs import ResidualCodec
from parallel_core.comm.codecs.residual import BaseBuffers
from support.compression import Link
from support.recorded_graphs import RecordedGraphs

NAMES = ["8bit", "4bit", "residual"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# A value returns within this fraction of its scale group's largest, at a first step.
HALF_STEP = {"8bit": 1 / 254, "4bit": 1 / 14, "residual": 1 / 14}


def largest_of_own_group(values, width):
    return torch.cat([group.abs().max().expand(len(group)) for group in values.split(width)])


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60)
@given(
    head_size=st.sampled_from([1, 3, 7, 40, 64, 65, 72, 128]),
    heads=st.integers(1, 11),
    exponent=st.integers(-3, 2),
    outlier=st.sampled_from([1, 100]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 99),
)
def test_a_value_returns_within_half_a_step_of_its_own_scale_group(
    name, head_size, heads, exponent, outlier, dtype, seed
):
    values = torch.randn(heads * head_size, generator=torch.Generator().manual_seed(seed))
    values[seed % len(values)] *= outlier
    values[1::5] = 0
    values, link = (values * 10.0**exponent).to(dtype), Link(name, head_size)
    back = link(values)
    largest = largest_of_own_group(values.float(), link.codec.width(head_size))
    allowed = largest * (HALF_STEP[name] + torch.finfo(dtype).eps) + 1e-7
    assert ((back.float() - values.float()).abs() <= allowed).all()
    assert not back[1::5].any()
    link(values)
    assert link.nbytes == link.codec.wire_bytes(len(values), dtype.itemsize, head_size)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_limits_of_a_dtype_stay_finite_over_many_steps(name, dtype):
    info, link = torch.finfo(dtype), Link(name, 64)
    kinds = torch.tensor([0, 1, info.tiny, info.tiny / 8, info.max / 3, info.max], dtype=dtype)
    for step in range(40):
        signs = torch.randint(2, (4, 64)) * 2 - 1
        mixed = kinds[torch.randint(len(kinds), (4, 64))] * signs
        # Whole groups of each kind change their sign at every step, and others stay as they are.
        even = torch.cat([kinds * (-1) ** step, kinds]).repeat_interleave(64)
        values = torch.cat([even, mixed.flatten()])
        back = link(values)
        assert back.isfinite().all() and not back[:64].any()
        largest = values.abs() == info.max
        assert ((back.double() / values.double())[largest] > 0.1).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("step", [0, 1])
def test_an_overflow_is_not_hidden_and_stays_in_its_scale_group(name, value, step):
    link, values = Link(name, 64), torch.randn(128)
    for _ in range(step):
        link(values)
    values[3] = value
    back = link(values)
    assert not back[3].isfinite() and back[64:].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_size", [7, 128])
def test_both_ends_keep_the_same_base_and_errors_do_not_pile_up(dtype, head_size):
    link, values, errors = Link("residual", head_size), torch.randn(37 * head_size), []
    for _ in range(100):
        values += 0.05 * torch.randn_like(values)
        errors.append(float((link(values.to(dtype)) - values).std()))
        assert all(map(torch.equal, *(bases.by_part.values() for bases in link.bases)))
    assert max(errors[5:]) < 0.04
    for _ in range(12):
        back = link(values.to(dtype))
    assert (back - values).abs().max() < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", NAMES)
def test_no_error_leans_towards_zero(name):
    """Attention averages noise away, but not a lean."""
    link, values = Link(name, 128), torch.randn(2**16)
    link(torch.zeros_like(values))
    assert link(values) @ values / (values @ values) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("head_size", [8, 40, 64, 72, 80, 96, 128, 160, 256])
def test_the_share_of_16_bits_that_travels(head_size):
    values = 4096 * head_size
    for name, most in (("4bit", 0.27), ("residual", 0.15)):
        assert Link(name, head_size).codec.wire_bytes(values, 2, head_size) <= most * 2 * values


def test_a_call_with_other_layers_than_its_first_is_refused():
    codec, bases, like = ResidualCodec(), BaseBuffers(), torch.empty(0)

    def call(counts, is_first=False):
        with codec.serving(bases, is_first):
            for count in counts:
                codec.part(count, 64, like)

    call([64, 128], is_first=True)
    call([64, 128])
    for counts in ([64], [128, 64], [64, 128, 64]):
        with pytest.raises(ValueError, match=r"other layers .* Use compression 4bit"):
            call(counts)


class Counting(TorchDispatchMode):
    """Counts the operators that touch memory, and the bytes of their arguments and results."""

    def __init__(self):
        super().__init__()
        self.kernels = self.nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.__name__):
            read = args[1:] if func.__name__.startswith(("copy_", "new_")) else args
            self.kernels += 1
            self.nbytes += sum(tensor.nbytes for tensor in nested.tensors([read, result]))
        return result


@pytest.mark.parametrize("name", NAMES)
def test_the_stated_cost_is_that_of_a_gpus_operators_and_none_waits(name):
    values = torch.empty(2**20, dtype=torch.bfloat16, device="meta")
    link, out = Link(name, 128), torch.empty_like(values)
    for _ in range(2):
        assert RecordedGraphs().warm_up(lambda: link(values))[1] is None
    with Counting() as sender:
        encoded = link.send(values)
    with Counting() as receiver:
        link.receive(encoded, out)
    assert (sender.kernels, receiver.kernels) == link.codec.kernels
    moved = (sender.nbytes / len(values), receiver.nbytes / len(values))
    assert moved == pytest.approx(link.codec.moved_bytes(2), rel=0.08)
