"""Parses a PostgreSQL URL, so that its passwords reach the server and are never printed."""

import re
from urllib.parse import quote, unquote

from teamlog.domain.errors import ValidationError

# libpq would parse part of a password with an unescaped @ or / as a host name, and print it.
_URL_PATTERN = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<hosts>[^@/?]*)(?:/(?P<database>[^@?]*))?(?:\?(?P<query>[^@]*))?"
)
_SCHEMA_PATTERN = re.compile(r"[a-z_][a-z0-9_]{0,47}")
_PASSWORD_PARAMETERS = ("password", "sslpassword")
_LOCATION_PARAMETERS = ("host", "hostaddr", "port", "dbname", "service")


class PostgresUrl:
    """A parsed URL, whose `str()` has no passwords. An invalid URL raises `ValidationError`."""

    def __init__(self, url: str) -> None:
        parts = _URL_PATTERN.fullmatch(url) if url.isprintable() else None
        if not parts:
            raise _create_url_error("The store is neither sqlite nor a PostgreSQL URL.")
        self._parameters = _parse_query(parts["query"] or "")

        passwords = {"password": unquote(parts["password"] or "")}
        for name in _PASSWORD_PARAMETERS:
            if name in self._parameters:
                passwords[name] = self._parameters.pop(name)
        self.passwords = {name: value for name, value in passwords.items() if value}

        self.schema = self._parameters.get("schema", "teamlog")
        if not _SCHEMA_PATTERN.fullmatch(self.schema):
            raise _create_url_error(
                "A schema's name is up to 48 of a-z, 0-9 and _, and starts with no digit."
            )

        user = parts["user"] or ""
        hosts = parts["hosts"] or ""
        database = parts["database"] or ""
        user_prefix = f"{user}@" if user else ""
        self._base_url = f"postgresql://{user_prefix}{hosts}/{database}"
        # Equal for URLs that name the same server, database and schema.
        self.store_identity = (
            hosts.lower().removesuffix(":5432"),
            database or user,
            self.schema,
            *(self._parameters.get(name) for name in _LOCATION_PARAMETERS),
        )

    def set_default(self, name: str, value: str) -> None:
        """Add the libpq parameter `name`, unless the URL has it."""
        self._parameters.setdefault(name, value)

    def __str__(self) -> str:
        return self._format_url(self._parameters)

    @property
    def url(self) -> str:
        """The complete URL, including passwords."""
        return self._format_url(self._parameters | self.passwords)

    @property
    def libpq_url(self) -> str:
        """The URL without `schema`, and without passwords: libpq quotes a URL in its errors."""
        parameters = {name: value for name, value in self._parameters.items() if name != "schema"}
        return self._format_url(parameters)

    def is_password_exposed(self, variable: str, value: str) -> bool:
        """Return whether the environment variable `variable=value` contains a password of this URL.

        A short password is a substring of many values, so it counts only as the whole value of a
        password variable, or in the password position of a URL or connection string.
        """
        decoded_value = unquote(value)
        for password in self.passwords.values():
            if value == password and "PASS" in variable.upper():
                return True
            for fragment in (f":{password}@", f"password={password}"):
                if fragment in value or fragment in decoded_value:
                    return True
        return False

    def _format_url(self, parameters: dict[str, str]) -> str:
        query = "&".join(f"{quote(name)}={quote(value)}" for name, value in parameters.items())
        return f"{self._base_url}?{query}" if query else self._base_url


def is_same_store(first: PostgresUrl | None, second: PostgresUrl | None) -> bool:
    """Return whether both name the same store. None stands for the workspace's SQLite file."""
    if first is None or second is None:
        return first is second
    return first.store_identity == second.store_identity


def _parse_query(query: str) -> dict[str, str]:
    parameters = {}
    for pair in query.split("&"):
        if pair:
            name, _, value = pair.partition("=")
            parameters[unquote(name)] = unquote(value)
    return parameters


def _create_url_error(message: str) -> ValidationError:
    action = "Write postgresql://USER:PASSWORD@HOST/DATABASE?schema=NAME, with %40 for @, %2F for /"
    return ValidationError(reason="bad_store", message=message, action=action)
