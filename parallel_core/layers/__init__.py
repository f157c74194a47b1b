"""Parallel layers. They work on any torch module and know no model family."""
