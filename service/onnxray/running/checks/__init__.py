"""What went wrong in a run, and at which node."""
