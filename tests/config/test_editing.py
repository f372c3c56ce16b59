import pytest

from clawback.config.editing import apply_settings
from clawback.text.json_values import flatten_tree, parse_json5

SETTINGS = {"a": {"b": True, "c": {"d": "é"}}}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "// only a comment",
        "{ // old Mac\r x: 1}",
        "// top\n{ } // end",
        "\ufeff{\r\n  // é {\r\n  x: 1, /* } */\r\n}\r\n",
        "{'a': {/* none yet */}, x: 'a: {'}",
        '{"x": {"a": 1}, "a": { // here\n c: {e: [1, {b: 2}]}}}',
    ],
)
def test_adds_keys_and_preserves_existing_text(text):
    edited_text = apply_settings(text, SETTINGS)
    original_values = dict(flatten_tree(parse_json5(text.encode(), if_empty={})))
    assert dict(flatten_tree(parse_json5(edited_text.encode()))) == original_values | dict(flatten_tree(SETTINGS))
    remaining_characters = iter(edited_text)
    assert all(character in remaining_characters for character in text)
    assert "\r\n" not in text or "\n" not in edited_text.replace("\r\n", "")


@pytest.mark.parametrize("old_value", ["false", "null", "'no'", "-1.5", "[1, 2]"])
def test_replaces_value_in_place(old_value):
    assert apply_settings(f"{{a: {{b: {old_value} /* why */}}}}", {"a": {"b": True}}) == "{a: {b: true /* why */}}"
