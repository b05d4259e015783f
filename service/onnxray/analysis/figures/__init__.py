"""The figures of a report, worked out from a trace."""
