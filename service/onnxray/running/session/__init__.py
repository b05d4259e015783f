"""The process in which a runtime runs, and how a model is loaded into it."""
