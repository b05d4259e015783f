"""Lets the sweeper delete scenario figures that no scenario asks for any more."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade():
    op.add_column("scenario_figures", sa.Column("keep_until", sa.DateTime(timezone=True)))
    op.create_index("ix_scenario_figures_keep_until", "scenario_figures", ["keep_until"])
