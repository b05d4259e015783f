"""The history of a model or a bundle: labels, aliases, builds, baselines, policies, verdicts and acceptances.

Everything here is written once, and takes a `History` that says which of the two it works on. An *owner* is the
model or the bundle, and a *version* is a model's version or a bundle's release.
"""
