"""Lets a job that a gate is waiting for go ahead of the others."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade():
    op.add_column("jobs", sa.Column("awaited", sa.Boolean))
