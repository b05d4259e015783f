"""Run a result against the original."""
