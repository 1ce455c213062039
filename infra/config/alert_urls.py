"""Reads `notify_urls` in TEAM.md."""

import re
from hashlib import sha256
from importlib.util import find_spec

from teamlog.infra.config.yaml_fields import YamlMapping

_FIELD = "notify_urls"
_URL_SCHEME = re.compile(r"([a-z0-9]{2,32})://", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def read_urls(mapping: YamlMapping) -> dict[str, str]:
    """Return the URLs by id. An id is safe to store: it is the scheme, and a digest of the rest."""
    value: str | list[str] = mapping.get(_FIELD, str | list[str], default=[])
    urls = [value] if isinstance(value, str) else value
    if urls and not find_spec("apprise"):
        raise mapping.create_error(_FIELD, "it needs Apprise: pip install 'teamlog[notify]'")
    urls_by_id = {}
    for url in map(str.strip, urls):
        match = _URL_SCHEME.match(url) or _VARIABLE.fullmatch(url)
        if not match:
            problem = "each must be an Apprise URL, such as ntfy://topic, or ${VARIABLE}"
            raise mapping.create_error(_FIELD, problem)
        urls_by_id[f"{match[1]}-{sha256(url.encode()).hexdigest()[:16]}"] = url
    return urls_by_id
