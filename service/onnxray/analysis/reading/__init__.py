"""From the bytes of a model to its graphs and stored tensors."""
