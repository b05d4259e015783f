"""The rules, one file for each key of a policy. What cannot be known never passes in silence.

A rule is a function from its entry and a `Case` to an `Outcome`. To add one:

- A limit on another figure of the summary needs a line of `compare.figures.FIGURES`, and a field of that name
  in the diff's summary in `compare.records`.
- A limit on a run needs a line of `measurements.LIMITS`, and a field in its record and in its section.
- A new key of the policy needs a field in `policy.Policy` and in its language, and a file here with a `judge`
  function, listed in `checking`. Add the key to `rule_names`, so that its rules can be accepted, and its field
  to `bundles.policy.PartRules` and `_merge_into`, so that a bundle can set it for some parts.
"""
