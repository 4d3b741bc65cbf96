"""Alembic's entry point. `broker.store.database` provides a connection inside a transaction."""

from alembic import context

from broker.store.tables import metadata

context.configure(
    connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True
)
context.run_migrations()
