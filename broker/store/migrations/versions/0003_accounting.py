"""Pilots' cpu time, and what grid accounting says of a batch. For earlier ones both stay unknown."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("pilots", sa.Column("cpu_time", sa.Double(), nullable=True))
    op.add_column("pilots", sa.Column("provisional", sa.Boolean(), nullable=True))
    only = sa.text("provisional IS NOT NULL")
    op.create_index(
        "ix_pilots_provisional", "pilots", ["provisional"], sqlite_where=only, postgresql_where=only
    )
    op.add_column("batches", sa.Column("site", sa.Text(), nullable=True))
    op.add_column("batches", sa.Column("hepscore23", sa.Double(), nullable=True))
    op.add_column("batches", sa.Column("vo", sa.Text(), nullable=True))
