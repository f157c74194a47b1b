"""Uneven collectives on real ranks, on each transport that a CPU has, as GPUs would use it too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallel_core import Plan
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.group import Route
from parallel_core.comm.mesh import build_mesh, check_links
from parallel_core.comm.staging import Staging
from parallel_core.comm.transport import SHM_BACKEND

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8]


@st.composite
def cases(draw):
    ranks = draw(st.integers(2, 3))
    lengths = st.lists(st.integers(0, 5), min_size=ranks, max_size=ranks)
    return {
        "sizes": draw(lengths.filter(any)),
        "amounts": draw(st.lists(lengths, min_size=ranks, max_size=ranks)),  # [sender][receiver]
        "shape": draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)),
        "dim": draw(st.integers(0, 2)),
        "dtype": draw(st.sampled_from(DTYPES)),
    }


def check_collectives(breaks, sizes, amounts, shape, dim, dtype):
    mesh = build_mesh(Plan(ulysses=len(sizes)), breaks and breaks())
    group, ranks, dim = mesh.tokens, range(len(sizes)), dim % len(shape)
    check_links(mesh, torch.device("cpu"))
    rank, shape = group.rank, [*shape[:dim], sum(sizes), *shape[dim + 1 :]]
    whole = torch.randint(0, 30, shape, generator=torch.Generator().manual_seed(0)).to(dtype)

    def message(sender, receiver):
        return (torch.arange(amounts[sender][receiver]) + 40 * sender + 10 * receiver).to(dtype)

    # These two stay in flight while the others run.
    to, due = dict(enumerate(amounts[rank])), {peer: amounts[peer][rank] for peer in ranks}
    handle = group.all_to_all(torch.cat([message(rank, peer) for peer in ranks]), to, due)
    halo = mesh.background.comm_buffer(Route.NEIGHBOURS, 3, torch.device("cpu"))
    halo.sent.fill_(rank + 1)
    posted = mesh.background.transfer_async(halo)

    assert group.gather(whole.split(sizes, dim)[rank], dim, sizes).equal(whole)
    strided = (whole + rank).transpose(0, -1)
    assert group.all_reduce(strided).equal(sum(whole + peer for peer in ranks).transpose(0, -1))
    assert handle.wait().equal(torch.cat([message(peer, rank) for peer in ranks]))
    posted.wait()
    assert halo.received[:, 0].tolist() == [rank, (rank + 2) * (rank + 1 in ranks)]


@pytest.mark.parametrize(
    ("backend", "breaks"),
    [
        pytest.param(SHM_BACKEND, None, marks=pytest.mark.windows, id="shared memory"),
        pytest.param(SHM_BACKEND, GraphBreaks, marks=pytest.mark.windows, id="between graphs"),
        pytest.param("gloo", None, id="gloo"),
        pytest.param("gloo", Staging, id="staged gloo"),
    ],
)
def test_uneven_collectives(ranks, backend, breaks):
    @settings(max_examples=25)
    @given(cases())
    def check(case):
        ranks(len(case["sizes"]), check_collectives, breaks, *case.values(), backend=backend)

    check()
