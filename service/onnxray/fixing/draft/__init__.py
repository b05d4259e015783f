"""Hold a model as a graph that can be edited, with its large weights left on disk."""
