"""`onnxray.analyze`, `run`, `diff`, `check` and `fix`, each in the file of its name.

The commands of the same names only parse their options, make these calls and print the result.
"""
