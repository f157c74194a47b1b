"""Patch parallelism (DistriFusion): each rank holds one horizontal band of the image."""
