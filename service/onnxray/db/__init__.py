"""The tables, and transactions that behave alike on SQLite and PostgreSQL."""

from onnxray.db.engine import Database

__all__ = ["Database"]
