"""Compare with one card: times the last run's first steps under its plan, and in stock ComfyUI."""
