"""Devices and their memory: which there are, what is free, and copies to and from them."""
