import pytest

from manifold_sae.language.labels import build_token_label, format_token


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Monday", "Monday"),
        ("\n\n", '"\\n\\n"'),
        (" ", '" "'),
        ("", '""'),
        ("\x1b[2Jé\u202e", "\\x1b[2Jé\\u202e"),
    ],
)
def test_format_token_returns_visible_text_without_control_characters(text, expected):
    assert format_token(text) == expected


def test_label_orders_the_most_frequent_distinct_tokens_by_coordinate():
    texts = [" c", " a", "C", " b", *"defghij"]
    coordinates = [0.3, 0.1, 0.0, 0.2, *range(1, 6), -1, -2]
    assert build_token_label(texts, coordinates) == "a · b · c · d · e · f · g · h +2"


def test_label_truncates_long_tokens():
    label = build_token_label([letter * 500 for letter in "abc"], range(3))
    assert label == f"{'a' * 23}… · {'b' * 23}… +1"
