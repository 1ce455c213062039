"""Masking the secrets in the text of an approval request."""

import json
from urllib.parse import quote

import pytest

from teamlog.domain.approvals.masking import mask_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("API_KEY=abc123 make", "API_KEY=*** make"),
        ('{"password": "hunter2"}', '{"password": "***"}'),
        ("curl -H 'Authorization: Bearer abcdef123456' x", "curl -H 'Authorization: Bearer ***' x"),
        ("psql postgres://ann:s3cret@db/x", "psql postgres://ann:***@db/x"),
        ("curl -u ann:s3cret x", "curl -u ann:*** x"),
        ("gh --token abcdef123456; ls", "gh --token ***; ls"),
        ("echo sk-ant-0123456789abcdefgh", "echo ***"),
        ("-----BEGIN PRIVATE KEY-----\n" + "A" * 64 + "\n", "-----BEGIN PRIVATE KEY----- ***\n"),
        ("echo from-the-en\n  vironment", "echo ***"),
    ],
)
def test_a_secret_is_masked(text, expected):
    assert mask_secrets(text, {"MY_SECRET": "from-the-environment"}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "TOKEN=$(rm -rf ~)",
        "KEY=`reboot`",
        "X=bearer rm -rf ~",
        "curl http://localhost:8080",
        "git show 3b2e97e0a1c4d5e6f7a8b9c0d1e2f3a4b5c6d7e8",
        "ssh --key /home/ann/.ssh/id /tmp/agent.sock",
    ],
)
def test_text_without_a_secret_is_unchanged(text):
    assert mask_secrets(text, {"SSH_KEY_SOCKET": "/tmp/agent.sock", "KEYMAP": "rm"}) == text


@pytest.mark.parametrize(
    "value", ["c0rrect&h0rse;$(x)", "/Ab3+slash/first", 'it\'s "quoted"\\', "pässwörd |<>", "pin42"]
)
@pytest.mark.parametrize(
    "encode", [str, lambda value: quote(value, safe=""), lambda value: json.dumps(value)[1:-1]]
)
def test_a_known_value_is_masked_in_any_encoding(value, encode):
    text = f"run https://host/?q={encode(value)}&n=1 {encode(value)}"
    assert mask_secrets(text, {"DB_PASSWORD": value}) == "run https://host/?q=***&n=1 ***"


def test_the_password_in_a_url_variable_is_masked():
    assert (
        mask_secrets("login a&b|c;d", {"DATABASE_URL": "postgres://u:a%26b|c;d@db/x"})
        == "login ***"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mysql -u root -pswordfish shop", "mysql -u root -p*** shop"),
        ("mysqldump -p'a&b;c' shop", "mysqldump -p'***' shop"),
        ("sshpass -p swordfish ssh -p 22 host", "sshpass -p *** ssh -p 22 host"),
        ("docker login -u ann -p swordfish", "docker login -u ann -p ***"),
        ("PASSWORD='a&b;c|d' make", "PASSWORD='***' make"),
        ('{"password": "a&b(c)"}', '{"password": "***"}'),
        ("SECRET_KEY=/Ab3+x/yz make", "SECRET_KEY=*** make"),
        ("MYSQL_PWD=a*b$c make", "MYSQL_PWD=*** make"),
        ("psql postgres://ann:c0rrect&h0rse@db/x", "psql postgres://ann:***@db/x"),
        ("psql 'postgres://ann:/p@ss*@db/x'", "psql 'postgres://ann:***@db/x'"),
    ],
)
def test_a_password_with_punctuation_or_after_an_option_is_masked(text, expected):
    assert mask_secrets(text, {}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "mysql -P3306 -p shop; mkdir -p out",
        'TOKEN="$(reboot)"',
        "echo 'KEY=';reboot;''",
        "curl http://a:b;reboot;@host",
        "curl http://host:8080/users/ann@example.com",
    ],
)
def test_masking_never_hides_a_command(text):
    assert mask_secrets(text, {"USE_TOKEN": "true", "MAX_TOKENS": "8080"}) == text


def test_a_value_with_many_backslashes_is_masked_in_text_with_many_others():
    value = "\\" * 40 + "end"
    assert (
        mask_secrets("\\" * 200 + f" {json.dumps(value)}", {"A_KEY": value})
        == "\\" * 200 + ' "***"'
    )
