"""Both ends of a codec in one process, and a node with a codec."""

from contextlib import nullcontext

import torch

from parallel_core import Plan
from parallel_core.comm.codecs import ResidualCodec, codec_for
from parallel_core.comm.codecs.residual import BaseBuffers


class Link:
    """A sender and a receiver, each with bases of its own."""

    def __init__(self, name, head_size):
        self.codec, self.head_size = codec_for(Plan(ring=2, compression=name)), head_size
        self.bases, self.steps = (BaseBuffers(), BaseBuffers()), 0

    def send(self, values):
        with self._serving(self.bases[0]):
            part = self.codec.part(len(values), self.head_size, values)
            encoded = values.new_empty(part.nbytes, dtype=torch.uint8)
            part.encode(values, encoded)
            part.follow(encoded)
        self.nbytes = part.nbytes
        return encoded

    def receive(self, encoded, out):
        with self._serving(self.bases[1]):
            self.codec.part(len(out), self.head_size, out).decode(encoded, out)
        self.steps += 1
        return out

    def __call__(self, values):
        return self.receive(self.send(values), torch.empty_like(values))

    def _serving(self, bases):
        if isinstance(self.codec, ResidualCodec):
            return self.codec.serving(bases, is_first=self.steps == 0)
        return nullcontext()


def compressed(node, name):
    return (node[0], node[1] | {"compression": name})
