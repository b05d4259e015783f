"""Follow the model at given input sizes, to learn the shape of every tensor."""
