"""Splits one denoiser call over several devices.

`Plan` and `parallelize` are the public interface. Every module of this package is private.
"""

from .library import parallelize
from .plan import Plan

__all__ = ["Plan", "parallelize"]
