"""Counts the communication buffers that a split model keeps between its calls."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

from parallel_core.comm.group import Group


@contextmanager
def lasting_buffers():
    """Yield a function that returns the bytes of the buffers made since, and still alive."""
    made, make = [], Group.comm_buffer

    def comm_buffer(*args):
        buffer = make(*args)
        made.append((weakref.ref(buffer), buffer.received.nbytes))
        return buffer

    def nbytes():
        gc.collect()
        return sum(size for buffer, size in made if buffer() is not None)

    with mock.patch.object(Group, "comm_buffer", comm_buffer):
        yield nbytes
