"""The background workers, and the host side that drives them."""
