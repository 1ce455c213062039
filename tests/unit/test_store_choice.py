"""A coordinator inherits no PG* variable, so the stored URL must have their settings."""

from teamlog.infra.log.selection import parse_store_setting


def test_tls_variables_are_added_to_the_url_which_takes_precedence(monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    monkeypatch.setenv("PGSSLROOTCERT", "/from/variable")
    url = parse_store_setting("postgresql://me@db.example.org/teams?sslrootcert=/from/url").url
    assert "sslmode=verify-full" in url
    assert "sslrootcert=/from/url" in url
    assert "variable" not in url
