"""Report x report -> diff; report x policy -> verdict. Nothing here opens a model."""
