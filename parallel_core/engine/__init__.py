"""One rank's model under a plan. Workers and `parallelize` both run their calls through it."""
