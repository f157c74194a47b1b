"""Messages that are longer than the shared-memory buffer, and several that are open at once."""

import torch
import torch.distributed as dist

from parallel_core import Plan
from parallel_core.comm.mesh import build_mesh
from parallel_core.comm.shm_buffer import CHUNK_BYTES, SLOTS

LONGER_THAN_THE_BUFFER = (SLOTS + 2) * CHUNK_BYTES + 5
# Rows are senders and columns readers. Some shares are empty, some whole chunks, and some wrap.
AMOUNTS = [
    [3, LONGER_THAN_THE_BUFFER, 0],
    [CHUNK_BYTES, 0, 1],
    [LONGER_THAN_THE_BUFFER - 7, CHUNK_BYTES + 1, 9],
]


def message(sender, reader):
    """Make a message in which no two chunks are alike, so that a chunk in the wrong place shows."""
    period = (torch.arange(251) + 40 * sender + 10 * reader).to(torch.uint8)
    length = AMOUNTS[sender][reader]
    return period.repeat(length // 251 + 1)[:length]


def check_long_messages(device="cpu"):
    with torch.device(device):
        _check_long_messages()


def _check_long_messages():
    mesh = build_mesh(Plan(ulysses=3))
    group, rank, peers = mesh.tokens, mesh.tokens.rank, range(3)
    to, due = dict(enumerate(AMOUNTS[rank])), {peer: AMOUNTS[peer][rank] for peer in peers}
    sent = torch.cat([message(rank, peer) for peer in peers])
    first, second = group.all_to_all(sent, to, due), mesh.background.all_to_all(sent + 1, to, due)

    values = torch.arange(LONGER_THAN_THE_BUFFER // 4, dtype=torch.int32)
    assert group.all_reduce(values + rank).equal(3 * values + 3)
    pieces = [message(peer, 0) for peer in peers]
    assert group.gather(pieces[rank], 0, [len(p) for p in pieces]).equal(torch.cat(pieces))
    expected = torch.cat([message(peer, rank) for peer in peers])
    assert second.wait().equal(expected + 1) and first.wait().equal(expected)


def open_transfers(groups, count):
    """Start transfers of growing length. Return their handles, and what each must bring."""
    rank, peers, opened = dist.get_rank(), range(dist.get_world_size()), []
    for index in range(count):
        sizes = dict.fromkeys(peers, length := 700 * index + 1)
        ramp = torch.arange(length) + 10**6 * index
        sent = torch.cat([ramp + 10**5 * rank + 10**4 * peer for peer in peers])
        expected = torch.cat([ramp + 10**5 * peer + 10**4 * rank for peer in peers])
        opened.append((groups[index % len(groups)].all_to_all(sent, sizes, sizes), expected))
    return opened
