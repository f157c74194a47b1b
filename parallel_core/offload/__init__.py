"""Offload: blocks that stay in RAM, and stream to the device as they run."""
