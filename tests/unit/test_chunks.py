"""Splitting a long text into chat messages."""

from hypothesis import given
from hypothesis import strategies as st

from teamlog.domain.chat.chunks import split_text

LINES = st.one_of(
    st.sampled_from(
        ["```", "```python", "~~~~", "| a | b |", "|---|:-:|", "| 1 | 2 |", "", "`" * 90]
    ),
    st.text("aé語😀 |-`", max_size=200),
)


@given(st.lists(LINES, max_size=40), st.integers(80, 300))
def test_chunks_fit_the_limit_and_keep_every_character(lines, max_bytes):
    text = "\n".join(lines)
    chunks = list(split_text(text, max_bytes))
    assert all(len(chunk.encode()) <= max_bytes for chunk in chunks)
    output_characters = iter("".join(chunks))
    assert all(character in output_characters for character in text.replace("\n", ""))


@given(st.text("aé語😀 \n", max_size=1000))
def test_plain_text_gets_no_extra_characters(text):
    assert "".join(split_text(text, 80)).replace("\n", "") == text.replace("\n", "")


def test_a_split_code_block_is_closed_and_reopened():
    code_lines = [f"print({number:04})" for number in range(10)]
    chunks = list(split_text("\n".join(["```python", *code_lines, "```", "after"]), 90))
    assert chunks == [
        "\n".join(["```python", *code_lines[:6], "```"]),
        "\n".join(["```python", *code_lines[6:], "```", "after"]),
    ]


def test_a_split_table_repeats_its_header():
    header = ["| a | b |", "|---|---|"]
    rows = [f"| {number} | {number} |" for number in range(9)]
    chunks = list(split_text("\n".join([*header, *rows, "", "x" * 70]), 80))
    assert chunks == [
        "\n".join([*header, *rows[:6]]),
        "\n".join([*header, *rows[6:], ""]),
        "x" * 70,
    ]
