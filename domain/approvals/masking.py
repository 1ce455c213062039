"""Masks secrets in the text of a permission request, before it is stored or shown.

The value of a secret variable is masked whatever it contains. A secret that is recognized only by
its form is masked up to the first character that a shell acts on, so a mask cannot hide a command.
"""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

MASK = "***"

_SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|_pwd|_pass)"
_SECRET_VARIABLE = re.compile(
    rf"{_SECRET_NAME}|^pass$|_(?:pat|auth)$|custom_headers", re.IGNORECASE
)
_LOCATION_VARIABLE = re.compile(r"_(?:file|path|dir|home|sock|socket|control)$", re.IGNORECASE)
_PASSWORD_VARIABLE = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_FLAG_VALUES = ("true", "false", "none", "null")
_MIN_SECRET_LENGTH = 8
_MIN_PASSWORD_LENGTH = 4

_WORD_CHARACTER = r"(?:[\w.+/=:@%,^!#*?~-]|(?<=\w)\$(?=\w))"
_NOT_A_PATH = r"(?!(?-i:/(?:[a-z]+|Users)(?:/|\s|$))|[.~-])"
_SECRET_OPTION = rf"--[\w-]{{0,30}}{_SECRET_NAME} "
_PASSWORD_OPTION = (
    r"(?-i:\b(?:mysql|mariadb)[\w-]{0,12}(?: [^\s;&|]{1,200}){0,20}? -p"
    r"|\bsshpass(?: -\w+){0,3}? -p ?"
    r"|\b(?:(?:docker|podman|az) login|mongo(?:sh|dump|restore)?)(?: [^\s;&|]{1,200}){0,20}? -p "
    r"|\bredis-cli(?: [^\s;&|]{1,200}){0,20}? -a )"
)
_SECRET_WORD_PREFIX = (
    rf"{_SECRET_NAME}: |{_SECRET_OPTION}[\"']?|\bbearer |authorization: \w{{1,9}} "
)
_UNQUOTED_SECRET = re.compile(
    rf"((?:{_SECRET_NAME}\\?[\"']? ?[=:] ?\\?[\"']|{_SECRET_NAME}[=:]"
    rf"|(?:{_SECRET_WORD_PREFIX})(?={_WORD_CHARACTER}{{{_MIN_SECRET_LENGTH}}})){_NOT_A_PATH}"
    rf"|{_PASSWORD_OPTION}[\"']?){_WORD_CHARACTER}++"
    r"|((?: -u | --user )[\w.%-]{0,64}:)(?!\d{1,5}\b)[\w.+=%,^!#*?~/@-]++(?= |$)"
    r"|\b(?:(?:sk|pk|rk|gh[pousr]|github_pat|glpat|xox[a-z]|npm|hf)[-_]|AKIA|AIza|eyJ)[\w.-]{16,}+"
    r"|\d{6,12}:[\w-]{30,}+",
    re.IGNORECASE | re.ASCII,
)
# After one `&` or `;`, a shell would see only the start of a word that ends in `@host`.
_URL_PASSWORD = re.compile(
    r"(://[\w.%-]{0,64}:)(?!\d{1,5}[/?#,])"
    r"((?:[\w.+=%,^!#*?~:/@-]|\$(?=\w)){0,200}(?:[&;][\w.+=%,^!#~:-]{0,200})?)(?<!:)(?=@)"
)
_QUOTED_STRING = re.compile(r"""\\.|'[^']*+'|"(?:\\.|[^"\\])*+\"""", re.DOTALL)
_QUOTED_SECRET_PREFIX = re.compile(
    rf"(?:{_SECRET_NAME}[\"']? ?[=:] ?|{_SECRET_OPTION}|{_PASSWORD_OPTION})\Z", re.IGNORECASE
)
_QUOTED_SECRET = re.compile(rf"{_NOT_A_PATH}(?!\$)(?:(?!\$[({{])[^\s`])++")
_MAX_PREFIX_CHARACTERS = 120
_PRIVATE_KEY = re.compile(r"(PRIVATE KEY-----)(?:(?:\s|\\n)++[A-Za-z0-9+/=]{20,}+)++")


def mask_secrets(text: str, environment: Mapping[str, str]) -> str:
    """Return `text` with each secret replaced by `MASK`.

    A secret is recognized by its form, or as the value of a variable in the agent's `environment`
    whose name suggests a secret.
    """
    secret_values = set(_list_secret_values(environment))
    for value in sorted(secret_values, key=len, reverse=True):
        text = re.sub(_build_value_pattern(value), MASK, text)
    text = _PRIVATE_KEY.sub(rf"\1 {MASK}", text)
    text = _QUOTED_STRING.sub(_mask_quoted_string, text)
    text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _UNQUOTED_SECRET.sub(_mask_unquoted_secret, text)


def _list_secret_values(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        value = value.strip()
        url_match = re.match(r"[\w+.:-]+://[^:/@\s]*:(\S+)@", value)
        if url_match and len(url_match[1]) >= _MIN_PASSWORD_LENGTH:
            yield unquote(url_match[1])
        if not _SECRET_VARIABLE.search(name) or _LOCATION_VARIABLE.search(name):
            continue
        min_length = _MIN_PASSWORD_LENGTH if _PASSWORD_VARIABLE.search(name) else _MIN_SECRET_LENGTH
        if len(value) >= min_length and value.lower() not in _FLAG_VALUES:
            yield value


def _build_value_pattern(value: str) -> str:
    """Match `value` as written, percent-encoded, escaped for JSON or a shell, or line-wrapped."""
    words = value.split()
    # A run of backslashes gets one pattern, or matching could take exponential time.
    characters = re.sub(r"\\+", r"\\", "".join(words))
    character_patterns = []
    for character in characters:
        pattern = re.escape(character)
        if character == "\\":
            pattern = r"(?:\\|%5[cC])+"
        elif not (character.isascii() and character.isalnum()):
            encoded = "".join(f"%{byte:02x}" for byte in character.encode(errors="replace"))
            pattern = (
                rf"(?:(?i:{encoded}|\\u{ord(character):04x})|'\\''|'\"'\"'|\\{{0,3}}{pattern})"
            )
        character_patterns.append(pattern)
    separator = r"(?:\s|%20|\+|\\[n ])*" if len(words) > 1 else r"\s*"
    pattern = separator.join(character_patterns)
    if len(value) < _MIN_SECRET_LENGTH:  # it could be part of an ordinary word
        return rf"(?:(?<![A-Za-z0-9])|(?<= -p)){pattern}(?![A-Za-z0-9])"
    return pattern


def _mask_quoted_string(match: re.Match[str]) -> str:
    """Mask a quoted word that is assigned to a secret. A shell does not act on its punctuation."""
    quote = match[0][0]
    content = match[0][1:-1]
    prefix_start = max(0, match.start() - _MAX_PREFIX_CHARACTERS)
    prefix = match.string[prefix_start : match.start()]
    if _QUOTED_SECRET.fullmatch(content) and _QUOTED_SECRET_PREFIX.search(prefix):
        return f"{quote}{MASK}{quote}"
    return match[0]


def _mask_unquoted_secret(match: re.Match[str]) -> str:
    """Keep the name or option that precedes the secret, if the pattern captured one."""
    prefix = match[1] or match[2] or ""
    return prefix + MASK
