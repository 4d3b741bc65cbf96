"""Each pilot's latest report of its work. That of earlier pilots stays unknown."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("pilots", sa.Column("work", sa.JSON(), nullable=True))
