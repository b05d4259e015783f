"""Find the attribute that keeps a model from giving its samples' expected outputs."""
