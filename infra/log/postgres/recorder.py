"""Creates the tables of one schema, through eventsourcing's recorder."""

from eventsourcing.postgres import PostgresAggregateRecorder, PostgresDatastore
from psycopg import ProgrammingError
from psycopg.rows import dict_row
from psycopg.sql import SQL, Identifier

from teamlog.infra.log.postgres.connections import Connection

_CREATE_TABLE_STATEMENTS = (
    "CREATE TABLE keys (team text, key text, position bigint, PRIMARY KEY (team, key))",
    "CREATE TABLE links (id integer GENERATED ALWAYS AS IDENTITY, host text PRIMARY KEY)",
    "CREATE UNLOGGED TABLE errands "
    "(id text, sender text, recipient text, is_reply boolean, body bytea, expires timestamptz)",
    "CREATE TABLE log_format (format integer)",
)


class _Datastore(PostgresDatastore):
    """Its pool is never opened, because that would wait forever for an unresponsive server."""

    def __init__(self, schema: str) -> None:
        super().__init__("", "", "", "", "", schema=schema, originator_id_type="text")

    def register_type_adapters(self) -> None:
        """Do nothing: rows are sent as one binary array per column, which needs no adapter."""


class LogRecorder(PostgresAggregateRecorder):
    """An aggregate recorder: an application recorder locks the table to order all teams."""

    def __init__(self, schema: str) -> None:
        super().__init__(_Datastore(schema))
        self.sql_create_statements += [
            SQL(statement).format() for statement in _CREATE_TABLE_STATEMENTS
        ]

    def create_tables(self, connection: Connection, format_version: int) -> None:
        """Create the schema and its tables, unless they exist. Call this in a transaction.

        If several hosts call it concurrently, the first creates them.
        """
        schema = self.datastore.schema
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"teamlog {schema}"])
        relations = connection.execute(
            "SELECT relname FROM pg_namespace n LEFT JOIN pg_class ON relnamespace = n.oid "
            "WHERE nspname = %s",
            [schema],
        ).fetchall()
        if ("log_format",) in relations:
            return
        if (self.events_table_name,) in relations:
            raise ProgrammingError(f"the schema {schema} holds another program's events")
        # IF NOT EXISTS would need the privilege to create a schema, even if this one exists.
        if not relations:
            connection.execute(SQL("CREATE SCHEMA {}").format(Identifier(schema)))
        self._create_table(connection.cursor(row_factory=dict_row))
        connection.execute("INSERT INTO log_format VALUES (%s)", [format_version])
