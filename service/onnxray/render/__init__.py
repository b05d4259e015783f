"""Reports, diffs, runs, fixes and verdicts in words: as text, Markdown, JUnit or a pull request's comment."""
