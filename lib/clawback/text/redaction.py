"""The redactor, which replaces secrets in text and in JSON values with markers.

Three detectors return the spans to replace. A secret is identified by its name (`token=...`), by its context (a URL,
a command's flag or a sentence), or by its own format (a provider's token, a JWT, a private key or a random blob).
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, Literal

from clawback.text.formatting import truncate_line
from clawback.text.strings import build_word_set, compile_lazily

REDACTION_MARKER = "[REDACTED]"

_Span = tuple[int, int, str]  # start, end and marker
# Removing a secret can expose an adjacent one. The limit keeps the time linear for adversarial text.
_MAX_PASS_COUNT = 5
_MAX_SECRET_LENGTH = 4000

_PLACEHOLDER = compile_lazily(
    r"""(?:(?i:bearer|basic|token|bot)\ )?
    (?: \[REDACTED(?:-[A-Z]+)?\]
      | \\?\$(?:[A-Z_][A-Z0-9_]*+|[a-z_][A-Za-z_]*+|\d) | \$env:\w++ | %[A-Z_]++% | %[sdvq] | %\(\w++\)s
      | (?:\\?\$\{[\w.]*+(?::[-?])?\}?\W{0,3}+)++ | \$?\{\{.* | \$\(.* | \#?\{[\w.\[\]()]*+\}
      | <[A-Za-z_ -]++>? | [*•.…]++ | [a-z_-]{1,12}[_-]\.\.\. | [xX]{3,}+
      | (?i:your[_-][a-z_-]++)
    )?""",
    re.VERBOSE,
)


def redact_text(text: str) -> str:
    """Replace each secret in `text` with a marker. This is idempotent."""
    for _ in range(_MAX_PASS_COUNT):
        spans = _find_secrets(text)
        if not spans:
            break
        text = _replace_spans(text, spans)
    return text


def has_secret(text: str) -> bool:
    """Return whether `redact_text` would change `text`. A marker is not a secret."""
    return bool(_find_secrets(text))


def redact_data(value: Any) -> Any:
    """Return a copy of a JSON value with every string redacted, and with the values of secret-named keys replaced."""
    return _redact_field("", value)


def redact_line(text: str, max_length: int) -> str:
    """Redact `text`, then truncate it to one line of at most `max_length` characters."""
    return truncate_line(redact_text(text[: max_length * 8 + _MAX_SECRET_LENGTH]), max_length)


def has_secret_or_marker(text: str) -> bool:
    """Return whether `text` contains a secret or a redaction marker."""
    return REDACTION_MARKER.removesuffix("]") in text or has_secret(text)


def _redact_field(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        # {"name": "DB_PASSWORD", "value": ...} is the usual form of variable and header lists.
        field_names_by_key = {"value": str(value.get("name") or name)} if "value" in value else {}
        return {
            redact_text(key) if isinstance(key, str) else key: _redact_field(
                field_names_by_key.get(key) or str(key), item
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        # In an argument vector, a flag names the item after it.
        flags = [item if isinstance(item, str) and item.startswith("--") else name for item in value]
        return [_redact_field(flag, item) for flag, item in zip([name, *flags], value, strict=False)]
    if isinstance(value, str | int) and not isinstance(value, bool) and _is_secret_field(name, str(value)):
        return REDACTION_MARKER
    return redact_text(value) if isinstance(value, str) else value


def _find_secrets(text: str) -> list[_Span]:
    # With one byte per character, offsets match those of `text`, and case folding is fast.
    ascii_bytes = text.encode("ascii", "replace")
    lower_text = ascii_bytes.lower().decode()
    # Substring search dominates the cost. Each keyword is searched once, and its patterns run only if it occurs.
    keywords = [keyword for keyword in _KEYWORDS if keyword in lower_text]
    spans = _find_token_secrets(text, ascii_bytes)
    if keywords:
        spans += _find_named_secrets(text, lower_text, keywords)
        spans += _find_contextual_secrets(text, lower_text, keywords)
    if not text.isascii():
        spans += _find_translated_passwords(text)
    if "key" in keywords:
        spans += _find_private_keys(text)
    return spans


def _replace_spans(text: str, spans: list[_Span]) -> str:
    parts: list[str] = []
    offset = 0
    for start, end, marker in sorted(spans, key=lambda span: (span[0], -span[1], span[2] != REDACTION_MARKER)):
        if start >= offset:
            parts += text[offset:start], marker
        offset = max(offset, end)
    return "".join([*parts, text[offset:]])


def is_placeholder(value: str) -> bool:
    """Return whether `value` is empty, a marker, a placeholder, or a reference such as `$TOKEN`."""
    return _PLACEHOLDER().fullmatch(value) is not None


def _find_match_end(pattern: re.Pattern[str], text: str, start: int, max_length: int | None = None) -> int:
    """Return the end of the match of `pattern` at `start`, or `start` if there is none."""
    match = pattern.match(text, start, start + max_length if max_length else len(text))
    return match.end() if match else start


# Detection by name: assignments, JSON and YAML keys, headers and flags.

SecretKind = Literal["password", "token"]  # Only a password can be a plain word or a short number.

_NAME_WORD = compile_lazily(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_SUFFIXES = ("password", "passwd", "passphrase", "passcode", "passwort", "secret")
_TOKEN_SUFFIXES = ("token", "credential", "authorization", "apikey", "secretkey", "accesskey", "privatekey", "authkey")
_KEY_PREFIXES = {"api", "secret", "private", "access", "auth", "signing", "encryption", "master", "license", "account"}
_KEY_PREFIXES |= {"app", "client", "shared", "subscription", "service", "admin", "deploy", "consumer", "role"}
_LOGIN_PREFIXES = {
    "db",
    "smtp",
    "mail",
    "user",
    "admin",
    "root",
    "ftp",
    "redis",
    "mysql",
    "pg",
    "proxy",
    "auth",
    "wifi",
}
_QUALIFIERS = {"prod", "production", "dev", "staging", "test", "live", "old", "new", "base", "value", "hash", "b"}
_QUALIFIERS |= {"string", "confirm", "confirmation", "plain", "raw", "data", "hex"}
_METADATA_WORDS = {
    "file",
    "path",
    "dir",
    "url",
    "uri",
    "endpoint",
    "name",
    "id",
    "type",
    "count",
    "limit",
    "length",
    "len",
}
_METADATA_WORDS |= {
    "ttl",
    "expiry",
    "header",
    "prefix",
    "env",
    "var",
    "regex",
    "re",
    "pattern",
    "error",
    "budget",
    "size",
    "ms",
}
_NON_SECRET_WORDS = {
    "max",
    "min",
    "num",
    "has",
    "is",
    "no",
    "use",
    "show",
    "primary",
    "foreign",
    "sort",
    "cache",
    "public",
}
_NON_SECRET_WORDS |= {
    "pub",
    "storage",
    "partition",
    "session",
    "pattern",
    "idempotency",
    "unexpected",
    "first",
    "second",
}


@lru_cache(maxsize=4096)
def classify_secret_name(name: str) -> SecretKind | None:
    """Return the kind of secret for a `name` like `apiKey` or `--token`, or None for one like `token_count`."""
    words = [word.lower() for word in _NAME_WORD().findall(name)]
    is_upper_case = name.isupper()
    while words:
        last_word = words.pop()
        word = last_word if last_word.endswith("ss") else last_word.removesuffix("s")
        previous_word = words[-1] if words else ""
        if previous_word in _NON_SECRET_WORDS and not (previous_word == "session" and word != "key"):
            return None
        if word == "nopasswd":
            return None
        if word.endswith(_PASSWORD_SUFFIXES) or word == "sshpass":
            return "password"
        if word in ("pass", "pwd") and (
            previous_word in _LOGIN_PREFIXES or (is_upper_case and previous_word) or name in ("pwd", "Pwd", "--pass")
        ):
            return "password"
        if word.endswith(_TOKEN_SUFFIXES) or word == "auth" or name == "pass":
            return "token"
        if word == "key" and (
            previous_word in _KEY_PREFIXES or (is_upper_case and previous_word and last_word == word)
        ):
            return "token"
        if word in _METADATA_WORDS or last_word == "keys" or not (is_upper_case or word in _QUALIFIERS):
            return None
    return None


_NAME_STEMS = ("pass", "pwd", "secret", "token", "credential", "auth", "key")
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_-"
_MAX_NAME_LENGTH = 64
# An unquoted value is classified by this many characters, so rejecting one takes constant time.
_MAX_LOOKAHEAD = 120

_NAME_SUFFIX_AND_SEPARATOR = r"""[\w-]{0,40}+(?P<separator>
      (?:\\{0,7}+["'])?,?(?:\s|\\{1,4}n){1,40}+(?:\\*+["'])?value(?:\\*+["'])?[:=][ ]?
    | :[ ]?(?:str|string|&str)[ ]=[ ]
    | (?:\\{0,7}["'`]\]?|\*\*)?[ \t]{0,20}+(?::=|=>(?=[ ]?["'])|=(?![=>~])|:(?!:))(?:\*\*(?=[ ]))?[ \t]{0,20}+
    | >(?=[^<>\n]{1,200}</)
    | \\{0,7}["'],[ ]?(?=\\{0,7}["'])
    | [ ]{1,4}+(?=[^\s=-])(?![a-z]{1,12}[ .,][a-z ])
    | (?<=password)[ ](?=[a-z])
)"""
_OPENING_QUOTE = compile_lazily(r"""(?:[bfru]|\[\s{0,40})?(\\{0,7})(["'`])""")
_BLOCK_SCALAR = compile_lazily(r"""[|>][+-]?((?:\r?\n|\\{1,4}n)[ \t]++)([^\r\n\\"]++(?:\1[^\r\n\\"]++)*+)""")
_AUTH_SCHEME = compile_lazily(r"(?:bearer|basic|token|bot|digest|negotiate|ntlm|apikey|oauth|aws4-hmac-sha256)[ \t]++")
_UNQUOTED_VALUE = compile_lazily(
    r"""(?:[^\s"'`\\&;,<]|\\(?![nrt"'\\])|[&;,<](?![\s"'\\/&]|$|[\w. -]{1,30}[=:])|["'](?=\w))++"""
)
_REST_OF_LINE = compile_lazily(r"""(?:[ ]++[^\s"'`\\\#=:(){}|]++)*+(?=[ \t]*+(?:[\r\n\#]|$))""")
_PATH = compile_lazily(
    r"(?:~|\.\.?|\$\w+|[A-Z]:)?[/\\][a-z._][\w.-]*+(?:[/\\][\w.-]*+)*+(?<![A-Z])|[\w./-]+\.(?:json|pem|ya?ml)"
)
_OPAQUE_VALUE = compile_lazily(r"(?=.*\d|.{16})(?![\^~<>=]*+[\d.]++$)\S++")
_NUMBER = compile_lazily(r"[\d_.,]++[kKmM]?")
_EXPRESSION = compile_lazily(
    r"""[!&*(]*+(?:[A-Za-z_$][\w$]*+(?:\??\.|::|->))*+[A-Za-z_$]++\d{0,3}[A-Za-z_]*+(?:\((?!\d)|\[|<[A-Za-z])
      | (?:self|this|process|os|config|settings|options|opts|args|env|req|request|props|params|secrets)\??\.
      | [$&]?[{(\[] | &[A-Z]\w*+\{ | \$\w++\.\w""",
    re.VERBOSE,
)
_UNCLOSED_BRACKET = compile_lazily(r"""\w*+[(\[{][^)\]}"']++""")
_IDENTIFIER = compile_lazily(r"[!&*]?[A-Za-z_]++(?:\??\.[A-Za-z_]++)*+[!?:]?")
_DECLARATION = compile_lazily(r"(?:\b(?:const|let|var|val|mut|return|if|while) |\b(?:self|this)\.)$")
_PLAIN_WORDS = build_word_set(
    """true false null none nil undefined yes no on off str string int number bool boolean bytes any unknown object
    optional required await new async function lambda typeof not the a an is was if for to in it this that you your
    missing invalid expired empty unset set failed error denied permission sorry please see use include omit
    same-origin bearer basic oauth ok found no such cannot command write read"""
)


def _is_secret_field(name: str, value: str) -> bool:
    """Return whether the literal `value` of the field `name` is a secret."""
    if name.lower() in ("cookie", "set-cookie"):
        return not is_placeholder(value)
    kind = classify_secret_name(name) if len(name) <= _MAX_NAME_LENGTH else None
    return kind is not None and _is_secret_value(value, kind, name)


def _find_named_secrets(text: str, lower_text: str, keywords: list[str]) -> Iterator[_Span]:
    for stem in keywords:
        search_offset = 0
        while stem in _NAME_STEMS and (match := _compile_name_pattern(stem).search(lower_text, search_offset)):
            search_offset = match.start("separator")
            if span := _find_named_value(text, lower_text, match):
                search_offset = max(search_offset, span[1])
                yield *span, REDACTION_MARKER


@cache
def _compile_name_pattern(stem: str) -> re.Pattern[str]:
    return re.compile(stem + _NAME_SUFFIX_AND_SEPARATOR, re.VERBOSE | re.ASCII)


def _find_named_value(text: str, lower_text: str, match: re.Match[str]) -> tuple[int, int] | None:
    name_end, start = match.span("separator")
    search_start = max(0, name_end - _MAX_NAME_LENGTH)
    preceding_text = lower_text[search_start:name_end].rstrip(_NAME_CHARACTERS)
    name = text[search_start + len(preceding_text) : name_end]
    if preceding_text.endswith("\\") and name[0] in "nrt" and name[1:2].isupper():
        name = name[1:]
    if preceding_text.endswith(("api ", "secret ", "access ", "private ")):
        name = f"api {name}"
    separator = match["separator"].strip()
    secret_kind = classify_secret_name(name)
    if (
        secret_kind is None
        or preceding_text.endswith(("unexpected ", "::"))
        or (name == "pass" and preceding_text[-2:].strip().isalpha())
    ):
        return None
    if (not separator or separator.rstrip("\"'\\ ").endswith(",")) and not _is_argument_name(name, preceding_text):
        return None
    if separator == ">" and not preceding_text.endswith("<"):
        return None
    if quote_match := _OPENING_QUOTE().match(text, start):
        # In `"password: " + x` the quote closes a string that began before the name.
        is_closing_quote = (
            preceding_text.count(quote_match[2]) % 2 and quote_match[2] not in separator and not quote_match[1]
        )
        if is_closing_quote and not text[quote_match.end() : quote_match.end() + 1].isalnum():
            return None
        start = _skip_auth_scheme(lower_text, quote_match.end())
        end = _find_match_end(_compile_string_pattern(quote_match[1], quote_match[2]), text, start)
        return (start, end) if _is_secret_value(text[start:end], secret_kind, name) else None
    if block_match := _BLOCK_SCALAR().match(text, start):
        return None if is_placeholder(block_match[2]) else block_match.span(2)
    start = _skip_auth_scheme(lower_text, start)
    end = _find_match_end(_UNQUOTED_VALUE(), text, start, _MAX_LOOKAHEAD)
    value = text[start:end]
    if end - start == _MAX_LOOKAHEAD:
        value = (
            text[start : (end := _find_match_end(_UNQUOTED_VALUE(), text, start))]
            if not _EXPRESSION().match(value)
            else ""
        )
    value = _strip_closing_brackets(value)
    end = start + len(value)
    is_unspaced = match["separator"] in ("=", " ")
    if not _is_secret_value(value, secret_kind, name) or _is_code_or_prose(
        value, name, preceding_text, text[end : end + 2], is_unspaced
    ):
        return None
    if secret_kind == "password" and not is_unspaced and not preceding_text.rpartition("\n")[2].strip(" \t-"):
        end = _find_match_end(_REST_OF_LINE(), text, end)  # YAML and INI values may contain spaces
    return start, end


def _is_argument_name(name: str, preceding_text: str) -> bool:
    return name.startswith("--") or preceding_text.endswith((" set ", "\nenv ")) or preceding_text == "env "


def _skip_auth_scheme(lower_text: str, start: int) -> int:
    return _find_match_end(_AUTH_SCHEME(), lower_text, start)


@cache
def _compile_string_pattern(escape: str, quote: str) -> re.Pattern[str]:
    """Compile a pattern for string literal content up to `quote`, or to the line end if it is unterminated."""
    if not escape:
        return re.compile(rf"(?:[^{quote}\\\r\n]|\\.)*+")
    return re.compile(rf"(?:[^{quote}\\\r\n]|(?!{re.escape(escape)}{quote})\\++{quote}?)*+")


def _strip_closing_brackets(value: str) -> str:
    """Remove the closing brackets that belong to the text around `value`."""
    return value if "(" in value or "[" in value or "{" in value else value.rstrip(")]}")


def _is_secret_value(value: str, kind: SecretKind, name: str) -> bool:
    if is_placeholder(value) or value.lower() in _PLAIN_WORDS or not any(map(str.isalnum, value)):
        return False
    if kind == "password":
        return not (name.lower().endswith(("pwd", "secrets")) and _PATH().fullmatch(value[:_MAX_LOOKAHEAD]))
    if _NUMBER().fullmatch(value):
        return len(value) >= 6 and "tokens" not in name.lower()
    if name.lower().endswith("tokens") and value.isalpha():
        return len(value) >= 24
    if name.lower().endswith(("auth", "pass")) and not _OPAQUE_VALUE().fullmatch(value):
        return False
    return not _PATH().fullmatch(value[:_MAX_LOOKAHEAD])


def _is_code_or_prose(value: str, name: str, preceding_text: str, trailing_text: str, is_unspaced: bool) -> bool:
    """Return whether the unquoted `value` is an expression or a word of a sentence, rather than a literal."""
    if _EXPRESSION().match(value):
        # In `PASSWORD=ab(cd` the unclosed bracket is part of the literal.
        return not (is_unspaced and name.isupper() and _UNCLOSED_BRACKET().fullmatch(value))
    if value.rstrip(".:!?").lower() in _PLAIN_WORDS:
        return True
    if (is_unspaced and name.isupper()) or name.startswith("-") or not _IDENTIFIER().fullmatch(value):
        return False
    if _DECLARATION().search(preceding_text[-8:]):
        return True
    if "_" in value or "." in value.strip(".") or not (value.islower() or value.istitle()):
        return (
            trailing_text.startswith((",", ";", ")", " |", " ?", " }"))
            or classify_secret_name(value[-_MAX_NAME_LENGTH:]) is not None
        )
    return (
        trailing_text.startswith((")", " |", " ?"))
        or (trailing_text.startswith(",") and value == name)
        or (trailing_text[:1] == ";" and not is_unspaced)
    )


# Detection by context: a URL, a header, a command's arguments or a sentence.

# In each pattern, the last group that matched is the secret.
_ARGUMENT = r"""(?:\\?"([^"\n]{1,256}?)\\?"|'([^'\n]{1,256})'|(?!-)((?:[^\s"'`;|&\\]|\\(?![nr"]))++))"""
_OPTIONS = r"(?:(?!curl |mysql |mariadb |mongo |redis-cli |login )[^\n|;&]|(?<=\\)\n|(?<=\\\r)\n){0,300}?"
_PROSE_VALUE = r"""[ \t]++(?:"([^"\n]{1,256})"|'([^'\n]{1,256})'|`([^`\n]{1,256})`|(?!\[redacted)"""
_NOT_A_PASSWORD = (
    r"(?:[a-z]{2,30}(?:ed|ing|ly|able|ible)|a|an|the|not|no|in|on|at|to|too|for|of|my|your|our|that|this|it|also|only"
    r"|now|still|just|always|never|wrong|right|correct|incorrect|invalid|valid|empty|blank|set|unset|sent|kept|weak"
    r"|strong|short|long|longer|shorter|null|none|optional|fine|ok|okay|good|bad|safe|secure|different|same|there"
    r"|here|what|where|present|absent|unknown|hidden|shown|given|read|reset|written|taken|known|lost|old|out|part"
    r"|necessary|mandatory|case-sensitive|sensitive|about|as|very|one|and|or|if|when|from|under|inside|either)"
)
_TO_WORD_END = r"""(?:[^\s"'`\\]|\\(?![nr"\\]))*[^\s"'`.,;:)\\]"""
_WITH_DIGIT = r"(?=[a-z_.+/=~-]{0,40}\d)"

# Patterns for the lower-case text, by a keyword that must occur in it. Each starts with a literal, for speed.
_CONTEXT_PATTERNS: dict[str, tuple[str, ...]] = {
    "://": (
        r"""://[^\s/:"'<>\[]{0,128}+:(?!\d{1,5}[/?#,])([^\s/"'<>]{1,256})@(?=[\w\[$-])""",
        r"""://[\w.-]{1,64}+:(?!\d{1,5}\b|//)([\w+/=]{1,128}+)@(?=[\w-])""",
        rf"://{_WITH_DIGIT}([\w-]{{20,256}}+)@",
        r"://hooks\.slack\.com/(?:services|workflows|triggers)/([\w/-]++)",
        r"://(?:\w{1,9}\.)?discord(?:app)?\.com/api/(?:v\d+/)?webhooks/\d++/([\w-]++)",
        r"://(?:[\w-]{1,64}\.webhook\.office\.com/webhookb2|hooks\.zapier\.com/hooks/catch)/([\w@/-]++)",
        r"://calendar\.google\.com/calendar/ical/[^\s/]{1,200}+/private-(\w++)",
        r"://api\.telegram\.org/(?:file/)?bot(\d++:[\w-]++)",
    ),
    "?": (
        r"\?(?=[\w.%-]++=)(?:[^\s?]{0,2000}?[&;])??(?:key|sig|signature|x-amz-signature|code|jwt|sid)=([\w%.~+/=-]{12,}+)",
    ),
    "bearer": (rf"bearer[ \t]++(?:{_WITH_DIGIT}|(?=[\w.~+/-]{{16}}))([\w.~+/=-]{{3,}}[\w=])",),
    "cookie": (
        r"""cookies?\\*+["']?[ \t]?[:=][ \t]*+\\*+["']?(?=[\w.%-]{1,80}=[^\s=>])"""
        r"""((?:[^\n\r"'`\\]|(?<==)"[^"\s]*+")++)""",
    ),
    "pass": (
        rf"pass(?<=sshpass) (?:-v )?-p ?{_ARGUMENT}",
        rf"pass(?:in|out)? pass:{_ARGUMENT}",
        r"pass(?:word|phrase|code)(?: (?:for|to|of|on)(?: [^\s]{1,40}){1,3}?)?(?: (?:is|was)(?: now| still)?|'s):?"
        rf"{_PROSE_VALUE}(?!{_NOT_A_PASSWORD}(?![^\s.,;:!?)\\]))({_TO_WORD_END}))",
        rf"pass(?:wort|e)(?<!impasse)(?: \S{{1,40}}){{0,3}}? (?:ist|lautet|est):?"
        rf"{_PROSE_VALUE}{_WITH_DIGIT}({_TO_WORD_END}))",
        rf"password(?: to)?{_PROSE_VALUE}{_WITH_DIGIT}(?=\S{{6}})({_TO_WORD_END}))(?<=\S{{6}})",
    ),
    "identified by": (rf"identified by {_ARGUMENT}(?<=['\"])",),
    "secret": (rf"secret (?:is|was):?{_PROSE_VALUE}{_WITH_DIGIT}({_TO_WORD_END}))",),
    "token": (rf"token (?:is|was):? [\"'`]?{_WITH_DIGIT}([\w.~+/=-]{{7,}}[\w=])",),
    "key": (rf"key is:? [\"'`]?{_WITH_DIGIT}([\w~+/=-]{{11,}}[\w=])",),
    "pin is": (r"pin is(?<![a-z]pin is):? (\d{4,12})\b",),
    "card": (r"card\b[^\d\n]{0,30}+([2-6]\d{3}(?:(?:[ -]?\d{4}){3}|[ -]?\d{6}[ -]?\d{5}))(?![\w-])",),
    ".login(": (r"""\.login\([^,()\n]{1,128}+, ?(?:\\?"([^"\\\n]{1,256})\\?"|'([^'\n]{1,256})')\)""",),
    "-": (),
}
_KEYWORDS = tuple(dict.fromkeys([*_NAME_STEMS, *_CONTEXT_PATTERNS]))
# Commands that take a password after a short flag. They are searched only if `_PASSWORD_FLAG` matches.
_PASSWORD_FLAG = compile_lazily(r"-(?<=\s-)(?:p|[abwk] |s\b|[uo]pw |\w{3,9}pass |[a-z]{0,4}u|-(?:proxy-)?user|-cookie)")
_COMMAND_PATTERNS: dict[str, tuple[str, ...]] = {
    "curl": (
        rf"""curl {_OPTIONS}(?<=\s)(?:-[a-z]{{0,4}}u ?|--(?:proxy-)?user[ =])"""
        r"""(?:\\?"[^\s:"]{0,128}+:([^"\\\n]++)|'[^\s:']{0,128}+:([^'\n]++)|[^\s:"']{0,128}+:(?!//)([^\s"'\\]++))""",
        rf"""curl {_OPTIONS}(?<=\s)(?:-u ?|--user[ =])["']?([^\s:"']{{16,128}}):(?![^\s"'])""",
        rf"""curl {_OPTIONS}(?<=\s)(?:-b|--cookie) (?=\\?["']?[\w.-]{{1,80}}=){_ARGUMENT}""",
    ),
    "mysql": (rf"mysql{_OPTIONS} -p{_ARGUMENT}",),
    "mariadb": (rf"mariadb{_OPTIONS} -p{_ARGUMENT}",),
    "mongo": (rf"mongo(?:sh|dump|restore|export|import)? {_OPTIONS}(?<= )-p (?![\d:]++\s){_ARGUMENT}",),
    "redis-cli": (rf"redis-cli{_OPTIONS} -a {_ARGUMENT}",),
    "zip ": (rf"zip {_OPTIONS}(?<= )-p (?!\S*\.(?:zip|jar|whl|epub|\w+x)\b){_ARGUMENT}",),
    "7z": (rf"7z[az]? {_OPTIONS}(?<= )-p{_ARGUMENT}",),
    "mosquitto_": (rf"mosquitto_[ps]ub {_OPTIONS}(?<= )-p (?!\d{{2,5}}\b){_ARGUMENT}",),
    "security add-": (rf"security add-\w++-password {_OPTIONS}(?<= )-w {_ARGUMENT}",),
    "valkey-cli": (rf"valkey-cli{_OPTIONS} -a {_ARGUMENT}",),
    "rar ": (rf"rar {_OPTIONS}(?<= )-h?p{_ARGUMENT}",),
    "sqlcmd": (rf"sqlcmd {_OPTIONS}(?<= )-p ?{_ARGUMENT}",),
    "cqlsh": (rf"cqlsh {_OPTIONS}(?<= )-p {_ARGUMENT}",),
    "ipmitool": (rf"ipmitool {_OPTIONS}(?<= )-p (?!623\b){_ARGUMENT}",),
    "twine ": (rf"twine {_OPTIONS}(?<= )-p {_ARGUMENT}",),
    "ldap": (rf"ldap(?:search|add|modify|delete|whoami) {_OPTIONS}(?<= )-w {_ARGUMENT}",),
    "smbclient": (rf"""smbclient {_OPTIONS}(?<= )-u ?["']?[^\s%]{{1,128}}+%([^\s"']++)""",),
    "lftp": (rf"""lftp {_OPTIONS}(?<= )-u ["']?[^\s,]{{1,128}}+,([^\s"']++)""",),
    "openssl ": (rf"openssl {_OPTIONS}(?<= )-k {_ARGUMENT}",),
    "keytool": (rf"-(?:src|dest)?(?:store|key)pass {_ARGUMENT}",),
    "pdf": (rf"-(?<= -)[uo]pw {_ARGUMENT}",),
    "htpasswd": (rf"htpasswd -b \S{{1,256}}+ \S{{1,128}}+ {_ARGUMENT}",),
    "nmcli": (rf"nmcli {_OPTIONS}(?<= )password {_ARGUMENT}",),
    "unlock-keychain": (rf"unlock-keychain {_OPTIONS}(?<= )-p {_ARGUMENT}",),
    "sudo -": (rf"echo {_ARGUMENT} ?\| ?sudo -k?s\b",),
    "login ": (
        rf"login (?=-|\S{{1,99}} -){_OPTIONS}(?<= )-p {_ARGUMENT}",
        r"""login \S{1,128}+\s++password ([^\s\\"']++)(?=[ \t]*+(?:[\r\n\\"]|$))""",
    ),
}
# "Password" in languages whose letters the ASCII form of the text does not preserve.
_TRANSLATED_PASSWORD = compile_lazily(
    r"(?:密码|密碼|パスワード|비밀번호|ароль|ontraseña)(?: es| ?[:：=是为は는—-])? ?[\"'`「]?"
    r"(?=[!-~]{0,40}\d)((?:(?![\"'`\\])[!-~]){5,256}[A-Za-z0-9!])"
)


@cache
def _compile_context_pattern(keyword: str) -> re.Pattern[str] | None:
    patterns = (_CONTEXT_PATTERNS | _COMMAND_PATTERNS).get(keyword)
    return re.compile("|".join(patterns), re.ASCII) if patterns else None


def _find_translated_passwords(text: str) -> Iterator[_Span]:
    return (
        (*match.span(1), REDACTION_MARKER)
        for match in _TRANSLATED_PASSWORD().finditer(text)
        if not is_placeholder(match[1])
    )


def _find_contextual_secrets(text: str, lower_text: str, keywords: list[str]) -> Iterator[_Span]:
    if ("-" in keywords and _PASSWORD_FLAG().search(lower_text)) or ("pass" in keywords and "password " in lower_text):
        keywords = keywords + [command for command in _COMMAND_PATTERNS if command in lower_text]
    for pattern in filter(None, map(_compile_context_pattern, keywords)):
        for match in pattern.finditer(lower_text):
            start, end = match.span(match.lastindex or 0)
            if not is_placeholder(text[start:end]):
                yield start, end, REDACTION_MARKER


# Detection by format: providers' tokens, JWTs, private keys and random blobs.

_RUN_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_RUN_MAP = bytes(ord("x" if byte in _RUN_BYTES else " ") for byte in range(256))
_MIN_TOKEN_RUN = b"x" * 20
_MIN_BLOB_LENGTH = 40
_MAX_PREFIX_LENGTH = 16

# Each token contains a run of 20 token characters. A token may follow an escape such as \n or %3D.
_PROVIDER_TOKEN = compile_lazily(
    r"""(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=bot))
    (?: gh[pousr]_\w{16,} | github_pat_\w{20,} | gl(?:pat|rt|dt|ptt|cbt)-[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16,} | AIza[\w-]{30,} | GOCSPX-[\w-]{20,} | ya29\.[\w-]{20,} | 1//0[\w-]{30,}
      | sk-(?:ant|proj|or|svcacct|admin)-[\w-]{12,} | sk-(?=[\w-]{0,40}[A-Z0-9]|[a-z]{20})[\w-]{17,}
      | [sr]k_(?:live|test)_\w{12,} | pypi-Ag[\w-]{20,} | xapp-\d-[\w-]{12,} | tskey-[\w-]{16,}
      | (?:hf|npm|gsk|r8|whsec|ntn|sk|sbp|shp(?:at|ss|ca)|lin_api|do[opr]_v1|secret)_[A-Za-z0-9]{24,}
      | (?:xai|pplx|nvapi|tvly|csk)-(?:dev-)?[A-Za-z0-9]{24}[\w-]* | dckr_pat_[\w-]{20,} | hvs\.[\w-]{20,}
      | (?:dapi|SK|key-)[0-9a-f]{32}\b | AGE-SECRET-KEY-\w{20,} | SG\.[\w-]{20,24}(?![\w-])
      | \d{6,12}(?::|%3A)(?:AA[\w-]{28,}|[\w-]{35}(?![\w-]))
    )""",
    re.VERBOSE | re.ASCII,
)
_TOKEN_CANDIDATE = compile_lazily(r"[^0-9]*+[0-9]|A[AIKS]|[a-z]{2,7}+[_-](?:[a-z]{2,7}+[_-])?(?:[A-Z]|[A-Za-z]{12})")
_DOTTED_TAIL = compile_lazily(r"(?:\.[\w-]{16,}+)*+", re.ASCII)
_DISCORD = compile_lazily(r"[MNO][\w-]{23,27}\.[\w-]{6}\.[\w-]{27,}", re.ASCII)
_SLACK = compile_lazily(r"xox[abeprscd][-.][\w.%-]{9,}[\w%]", re.ASCII)
_JWT = compile_lazily(r"eyJ[\w-]{5,}+(\.[\w-]{2,}+\.[\w-]*+(?:\.[\w-]{8,}+){0,2})?", re.ASCII)

_KEY_DELIMITER = compile_lazily(r"-----? ?(BEGIN|END) [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?-----?")
_LINE_BREAK = r"(?:\s|\\++[nr])"
_KEY_BODY = compile_lazily(
    rf"(?:{_LINE_BREAK}*+(?:(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*+"
    rf"|(?:\d++[\t→]|[>#-] ?)?[A-Za-z0-9+/=]{{16,}}+))++"
    rf"(?:(?:\r?\n|\\++n)[A-Za-z0-9+/=]++(?![^\r\n\\\"'….]))?"
)
_KEY_BODY_BACKWARDS = compile_lazily(r"(?:\s|[nr]\\++)*+[A-Za-z0-9+/=]*+(?:(?:\s|\\)++[A-Za-z0-9+/=]{16,}+)*+")
_BASE64_LINE = compile_lazily(r"[A-Za-z0-9+/]{16}")

_PUBLIC_ID = compile_lazily(r"(?:call|toolu|srvtoolu|tooluse|fc|rs|msg|req|resp|chatcmpl|sha\d+)[_-]")
_READABLE_NAME = compile_lazily(
    r"(?:[a-z]{0,20}+[_-]++|[A-Z]{1,20}+_|[A-Z]?[a-z]{3,20}+(?![a-z])|[0-9a-f]{1,12}+(?:-|$))++"
)
_SEGMENT = compile_lazily(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_HASH = compile_lazily(r"g?[0-9a-f]{40}|[0-9a-f]{64}|[0-9A-F]{40}")
_BASE64_TAIL = compile_lazily(r"(?:[+/]++[\w-]{8,}+|\+[\w+/]*+)*+=?=?", re.ASCII)


def _find_token_secrets(text: str, ascii_bytes: bytes) -> list[_Span]:
    """Return the spans of tokens and blobs. `ascii_bytes` is `text` with one byte per character."""
    spans: list[_Span] = []
    if "x" in text and "xox" in text:
        spans += [(*match.span(), REDACTION_MARKER) for match in _SLACK().finditer(text)]
    if "J" in text and "eyJ" in text:
        spans += [(*match.span(), "[REDACTED-JWT]") for match in _JWT().finditer(text) if match[1]]
    token_character_mask = ascii_bytes.translate(_RUN_MAP) + b" "
    end = 0
    while (start := token_character_mask.find(_MIN_TOKEN_RUN, end)) >= 0:
        end = token_character_mask.find(b" ", start)
        if text[start - 1] == "\\" and text[start] in "nrt":
            start += 1
        # Most long runs are identifiers, which rarely contain a digit.
        is_candidate = end - start >= _MIN_BLOB_LENGTH or _TOKEN_CANDIDATE().match(text, start, end)
        if is_candidate and (span := _find_token_in_run(text, start, end)):
            spans.append(span)
            end = span[1]
    return spans


def _find_token_in_run(text: str, start: int, end: int) -> _Span | None:
    search_start = start - _MAX_PREFIX_LENGTH if text[start - 1 : start] in (".", ":", "/", "%") else start
    if token_match := _PROVIDER_TOKEN().search(text, max(search_start, 0), end):
        return token_match.start(), _find_match_end(_DOTTED_TAIL(), text, end), REDACTION_MARKER
    if (
        text[end : end + 1] == "."
        and (token_match := _DISCORD().match(text, start))
        and _is_random_token(token_match[0])
    ):
        return *token_match.span(), REDACTION_MARKER
    if end - start >= _MIN_BLOB_LENGTH and _is_random_token(text[start:end]) and not _PUBLIC_ID().match(text, start):
        return start, _find_match_end(_BASE64_TAIL(), text, end), "[REDACTED-BLOB]"
    return None


def _is_random_token(token: str) -> bool:
    """Return whether `token` is random, not a name, date, UUID or hash, by its rate of character class changes."""
    if _READABLE_NAME().fullmatch(token):
        return False
    random_length = 0
    parts = token.replace("_", "-").split("-")
    for part in parts:
        if len(part) < 7 or _HASH().fullmatch(part):
            continue
        is_single_case = part.islower() or part.isupper()
        if is_single_case and len(parts) > 1 and len(part) <= 32 and not part.strip("0123456789abcdefABCDEF"):
            continue
        segments = _SEGMENT().findall(part)
        if len(part) / len(segments) < (5 if is_single_case else 3.1) or max(map(len, segments)) >= 26:
            random_length += len(part)
    return random_length >= 22


def _find_private_keys(text: str) -> Iterator[_Span]:
    """Yield the span of each PEM private key. If a delimiter is missing, the span covers the remaining lines."""
    if "V" not in text or "PRIVATE KEY" not in text:
        return
    delimiters = list(_KEY_DELIMITER().finditer(text))
    previous_end = 0
    for delimiter, next_delimiter in zip(delimiters, [*delimiters[1:], None], strict=False):
        start, end = delimiter.span()
        if start < previous_end:
            continue
        if delimiter[1] == "END":
            start -= _find_match_end(_KEY_BODY_BACKWARDS(), text[previous_end:start][::-1], 0)
            is_key = bool(_BASE64_LINE().search(text, start, delimiter.start()))
        elif next_delimiter and next_delimiter[1] == "END" and next_delimiter.start() - end < 20_000:
            end, is_key = next_delimiter.end(), True
        else:
            end = _find_match_end(_KEY_BODY(), text, end)
            is_key = end > delimiter.end()
        previous_end = end
        if is_key:
            yield start, end, REDACTION_MARKER
