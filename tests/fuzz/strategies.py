"""Hypothesis strategies that mix a parser's own tokens with arbitrary data."""

from hypothesis import strategies as st


def generate_text(tokens, max_size=20):
    """Return a strategy for up to `max_size` concatenated `tokens` and short arbitrary strings."""
    fragment = st.sampled_from(tokens) | st.sampled_from(tokens) | st.text(max_size=3)
    return st.lists(fragment, max_size=max_size).map("".join)


def generate_json(known_strings=("",)):
    """Return a strategy for small JSON values, whose keys and strings include `known_strings`."""
    text = st.sampled_from(known_strings) | st.text(max_size=5)
    numbers = st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=6,
    )


@st.composite
def mutate_json(draw, value, replacements):
    """Return a copy of the JSON `value` with one node removed, or drawn from `replacements`."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 5)) == 5:
        return draw(replacements)
    copy = value.copy()
    key = draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)) == 5:
        del copy[key]
    else:
        copy[key] = draw(mutate_json(value[key], replacements))
    return copy
