"""Alembic runs this script to migrate the database that `storage.database` has opened.

The connection is already in a transaction, which its owner commits or rolls back.
"""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
