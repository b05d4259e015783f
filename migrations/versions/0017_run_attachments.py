"""Keeps a run's changed samples and its reproducer apart from its result, which lists and verdicts read."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade():
    op.add_column("runs", sa.Column("changed_samples", sa.LargeBinary))
    op.add_column("runs", sa.Column("reproducer", sa.LargeBinary))
