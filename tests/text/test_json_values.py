import pytest

from clawback.text.json_values import parse_json5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n{a: 1", "Unterminated collection near line 2, at the end"),
        (b"{\na: 1\nb: 2}", "Expected comma or closing delimiter near line 3, at 'b'"),
    ],
)
def test_reports_line_of_syntax_error(data, cause):
    with pytest.raises(ValueError, match=cause):
        parse_json5(data)


@pytest.mark.parametrize(
    "text", ['{"a": 1, "A": 2}', "{a: 1, 'a': 2}", '{b: {"a": 1, /* x */ A: 2}}', r'{a: {}, "\u0061": 2}']
)
def test_rejects_duplicate_key(text):
    with pytest.raises(ValueError, match=r"duplicate key '[aA]'"):
        parse_json5(text.encode(), unique_keys=True)


def test_allows_same_key_in_other_object_string_or_comment():
    text = b"{a: {a: 1}, b: [{a: 'a: 1, a: 2'}, {a: 2}], // a: 3\n}"
    assert parse_json5(text, unique_keys=True) == parse_json5(text)


def test_attaches_comment_to_adjacent_entry():
    entries = parse_json5(b"[// one\n{a: '//x'}, // two\n/* three */ {a: 2},\n// four\n]", comment_key="comments")
    assert entries == [{"a": "//x", "comments": ["one", "two"]}, {"a": 2, "comments": ["three", "four"]}]


@pytest.mark.parametrize("data", [b'{"a": 1, "a": [16, true]}', b"{a: 1, /* again */ 'a': [0x10, true,],}"])
def test_uses_last_duplicate_key_by_default(data):
    assert parse_json5(data) == {"a": [16, True]}


@pytest.mark.parametrize(
    "data", [b"{a: 1, a: 2 3}", b"[" * 100_000, b'["caf\xe9"]'], ids=["syntax", "depth", "encoding"]
)
def test_raises_value_error_for_invalid_input(data):
    with pytest.raises(ValueError, match=r"not valid JSON5|not saved as UTF-8"):
        parse_json5(data)
