"""What the elements of the stored tensors show."""
