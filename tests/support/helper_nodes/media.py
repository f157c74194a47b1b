"""Seeded pictures and sound, for the stock nodes that condition a video on them."""

import torch

from .basics import node


@node(("IMAGE",), frames="INT", seed="INT")
def SeededFrames(frames, seed):
    return (torch.rand(frames, 40, 56, 3, generator=torch.Generator().manual_seed(seed)),)


@node(("AUDIO_ENCODER_OUTPUT",), seconds="INT")
def SeededAudioFeatures(seconds):
    """Return what wav2vec 2 would: 25 layers, each with 50 rows for a second."""
    layers = torch.randn(25, 1, 50 * seconds, 1024, generator=torch.Generator().manual_seed(0))
    return ({"encoded_audio_all_layers": list(layers)},)
