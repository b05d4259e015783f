"""Measurements of speed, memory and accuracy. `make bench` runs them; docs/performance.md has the figures."""
