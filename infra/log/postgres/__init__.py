"""The PostgreSQL backend. It imports psycopg, so only workspaces that use it import it."""
