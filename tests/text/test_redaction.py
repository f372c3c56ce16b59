import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawback.text.redaction import has_secret, has_secret_or_marker, redact_data, redact_line, redact_text

# Concatenated, so that secret scanners do not flag them.
RANDOM_TEXT = "aB3dE9fG" + "h1Jk7LmN" + "p2Qr8StU" + "v4Wx6YzA" + "c5Ki0OoZ" + "q7Ty2RwE"
SECRET = "hunt" + "er2Xy9"
JWT = "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "JzdWIiOiIxIn0." + RANDOM_TEXT[:30]
BEGIN, END = (f"-----{edge} RSA PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))
KEY_LINES = f"MII{RANDOM_TEXT}/x+\n{RANDOM_TEXT[::-1]}\nAb1="

TEMPLATES = [
    "password=§",
    "zip -r -P § a.zip docs",
    "7z x -p§ a.7z",
    "mosquitto_sub -p 1883 -P § -t a",
    "security add-internet-password -s a -w §",
    "echo '§' | sudo -S reboot",
    "imap.login(user, '§')",
    "https://calendar.google.com/calendar/ical/me/private-§/basic.ics",
    "Das Passwort vom Router ist §",
    "le mot de passe est §",
    "DB_PASSWORD=§ ./run",
    "export OPENAI_API_KEY='§'",
    "PGPASSWORD=§ psql",
    "DB_PASS=§",
    "STRIPE_KEY=§",
    "SECRET_KEY_BASE=§",
    "GITHUB_TOKEN_FOR_CI=§",
    "aws_secret_access_key = §",
    "//registry.example/:_authToken=§",
    "API key: §",
    "Credentials: §",
    "**Password:** §",
    "db:\n  password: §\n  port: 5432",
    "password: |\n  §\nport: 1",
    "- name: DB_PASSWORD\n  value: §",
    '{"apiKey": "§", "n": 1}',
    '{"tokens": ["§"]}',
    "{'client_secret': '§'}",
    'password: str = "§"',
    'token := "§"',
    "'password' => '§',",
    'os.environ["API_TOKEN"] = "§"',
    "<password>§</password>",
    "Server=db;Password=§;Port=1",
    "postgres://app:§@db.internal/x",
    "redis://:§@cache",
    "https://x.test/a?b=1&access_token=§&c=2",
    "Authorization: Bearer §",
    "Authorization: Basic §",
    "curl -H 'X-Api-Key: §' x",
    '{"Authorization": "Bearer §"}',
    "sent Bearer § to it",
    "Cookie: §",
    "tool --password § --verbose",
    "tool --api-key=§",
    'tool --token "§"',
    '["tool", "--password", "§"]',
    "mysql -u root -p§ shop",
    "curl -s -u admin:§ https://x.test",
    "curl x \\\n  --user 'admin:§'",
    "sshpass -p § ssh box",
    "docker login -u me -p § registry",
    "redis-cli -h x -a § ping",
    "mysqldump -u root -p§ shop",
    "docker login -u a -p § x.test",
    "unzip -P § a.zip",
    "valkey-cli -a § ping",
    "unrar x -p§ a.rar",
    "sqlcmd -U sa -P §",
    "cqlsh -u a -p §",
    "ipmitool -U a -P § power status",
    "twine upload -p § a.whl",
    "ldapsearch -D a -w §",
    "smbclient //nas/a -U ada%§",
    "lftp -u ada,§ nas",
    "openssl enc -d -k § -in a",
    "keytool -list -storepass §",
    "pdftotext -upw § a.pdf",
    "htpasswd -b users ada §",
    "nmcli dev wifi connect home password §",
    "security unlock-keychain -p §",
    "aws configure set aws_secret_access_key §",
    "openssl rsa -passin pass:§",
    "CREATE USER a IDENTIFIED BY '§';",
    "machine x login me password §",
    "my password is §.",
    "The password for the staging db is §, thanks",
    "the token is §",
    "Пароль İß password=§",
]


def fill_template(template):
    return template.replace("§", f"sid={SECRET}; a=b" if "Cookie" in template else SECRET)


@pytest.mark.parametrize("template", TEMPLATES)
def test_redacts_only_secret(template):
    assert redact_text(fill_template(template)) == template.replace("§", "[REDACTED]")
    assert has_secret(fill_template(template))
    assert not has_secret(redact_text(fill_template(template)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_redacts_secret_in_json_and_keeps_it_valid(template):
    result = redact_text(json.dumps({"output": "first\n" + fill_template(template)}))
    assert SECRET not in result + redact_text(json.dumps(json.dumps(fill_template(template))))
    assert json.loads(result)["output"].startswith("first\n")


@pytest.mark.parametrize(
    "token",
    [
        "gh" + "p_" + RANDOM_TEXT[:16],
        "gh" + "s_" + "a" * 36,
        "github" + "_pat_" + RANDOM_TEXT,
        "gl" + "pat-" + RANDOM_TEXT[:20],
        "xo" + "xb-" + "1234567890",
        "AK" + "IA" + "ABCDEFGHIJKLMNOP",
        "AI" + "za" + RANDOM_TEXT[:35],
        "ya" + "29." + RANDOM_TEXT,
        "sk" + "-ant-api03-" + RANDOM_TEXT,
        "sk" + "-" + RANDOM_TEXT[:32],
        "sk" + "_live_" + RANDOM_TEXT[:24],
        "hf" + "_" + "abcDEF" * 6,
        "np" + "m_" + RANDOM_TEXT[:36],
        "S" + "G." + RANDOM_TEXT[:22] + "." + RANDOM_TEXT[:43],
        "123456789" + ":AA" + RANDOM_TEXT[:33],
        "M" + RANDOM_TEXT[:23] + ".Gh1jKl." + RANDOM_TEXT[:38],
    ],
)
def test_redacts_provider_token(token):
    assert redact_text(f"saw {token} here") == "saw [REDACTED] here"
    assert redact_text(f"a\\n{token}") == "a\\n[REDACTED]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"got {JWT}.", "got [REDACTED-JWT]."),
        (f"got {RANDOM_TEXT}", "got [REDACTED-BLOB]"),
        ("got " + "0a1b2c3d" * 6, "got [REDACTED-BLOB]"),
        (f"a\n{BEGIN}\n{KEY_LINES}\n{END}\nb", "a\n[REDACTED]\nb"),
        (f"a\n{BEGIN}\n{KEY_LINES}\n\nThe output was cut.", "a\n[REDACTED]\n\nThe output was cut."),
        (f"{KEY_LINES}\n{END}\nb", "[REDACTED]\nb"),
        (json.dumps(f"{BEGIN}\n{KEY_LINES}"), '"[REDACTED]"'),
        (
            f"https://api.telegram.org/bot123456789:AA{RANDOM_TEXT[:33]}/getMe",
            "https://api.telegram.org/bot[REDACTED]/getMe",
        ),
        ("https://hooks.slack" + ".com/services/T0/B0/abc", "https://hooks.slack.com/services/[REDACTED]"),
        ("https://discord" + ".com/api/webhooks/1/a-b", "https://discord.com/api/webhooks/1/[REDACTED]"),
        (f"https://x.test/?a=1&sig={RANDOM_TEXT[:20]}&b=2", "https://x.test/?a=1&sig=[REDACTED]&b=2"),
        ("amqp://u:p@ss@host/", "amqp://u:[REDACTED]@host/"),
        ("password: correct horse battery\nuser: a", "password: [REDACTED]\nuser: a"),
        ("password=swordfish", "password=[REDACTED]"),
        ("tool --password swordfish", "tool --password [REDACTED]"),
        ("tool --password swordfish now please", "tool --password [REDACTED] now please"),
        ("PASSWORD=Tr0ub(4)dor[x", "PASSWORD=[REDACTED]"),
        ("PASSWORD=ab(cd", "PASSWORD=[REDACTED]"),
        ("password: 1234", "password: [REDACTED]"),
        ("my password is swordfish", "my password is [REDACTED]"),
        ('password="a \\"b\\" c" x', 'password="[REDACTED]" x'),
        ('{"password": "cut off', '{"password": "[REDACTED]'),
    ],
)
def test_redacts_other_formats(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "unzip -p report.docx word/document.xml",
        "echo done | sudo tee a",
        "密码错误 (code 401)",
        "sha256:" + "9f86d081884c7d65" * 4,
        "sessions/2026-01-01T10-00-00-000Z_123e4567-e89b-12d3-a456-426614174000.jsonl",
        "/srv/app/node_modules/some-very-long-package-name-that-goes-on-and-on/index.js",
        f"toolu_01{RANDOM_TEXT} call_{RANDOM_TEXT[:24]}",
        "test_that_the_reader_keeps_every_byte_of_a_utf8_file_v2",
        "AbstractSingletonProxyFactoryBeanConfigurationHTTPAdapter",
        "task-list-for-the-2026-release disk-usage-report-2026-01",
        "=" * 60 + "-" * 60,
        'TOKEN=$GITHUB_TOKEN PASSWORD="${DB_PASSWORD}" SECRET=$(cat f) x',
        "token: ${{ secrets.TOKEN }}",
        'curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS"',
        "API_KEY=<your-key>",
        'max_tokens: 100, "input_tokens": 1234567, token_count=5, tokens: 12',
        "password_file=/run/secrets/db PWD=/home/a/b GOOGLE_APPLICATION_CREDENTIALS=/etc/app/key.json",
        "const token = await getToken();",
        "password = input('Password: ')",
        'API_KEY = os.environ["API_KEY"]',
        "def login(password: str, token: Token | None = None):",
        "connect(password=password, token=token)",
        "{ apiKey: options.apiKey, token: accessToken, key: 'name' }",
        "if token == other or password != again:",
        "SyntaxError: Unexpected token: foo",
        "The password is incorrect. The token is expired. A password is required.",
        "Enter password:\nnext line",
        "All tests pass: `make test`\n--- PASS: TestLogin",
        "Pass the --token flag to log in; use --password-stdin too",
        "mysql -u root -p shop; mkdir -p out; ssh -p 22 box",
        "http://localhost:3000/@scope/a git@github.com:a/b.git ssh://git@host:22/x",
        "author: Ada, sort_key=name, bearer of news",
        f"a file that starts with {BEGIN} is a key",
    ],
)
def test_preserves_text_without_secret(text):
    assert redact_text(text) == text


@pytest.mark.parametrize("template", ["密码是§。", "Пароль: §", "mi contraseña es §.", "パスワードは§です"])
def test_redacts_password_in_non_latin_script(template):
    assert redact_text(fill_template(template)) == template.replace("§", "[REDACTED]")


def test_redacts_card_number_only_when_labelled():
    card_number = "5555 5555 " + "5555 4444"
    assert redact_text(f"my card number is {card_number}.") == "my card number is [REDACTED]."
    assert redact_text(f"parcel {card_number}") == f"parcel {card_number}"


def test_redacts_data_by_key_and_by_text():
    data = {
        "env": {"DB_PASSWORD": "plain words", "HOME": "/home/a", "TOKEN": "$TOKEN"},
        "argv": ["tool", "--password", "x", f"token={SECRET}"],
        "headers": [{"name": "Authorization", "value": "abc"}, {"Cookie": "sid=1"}],
        "passwords": ["a1", 1234],
        "usage": {"tokens": 1234567, "max_tokens": 5, "token": None, "secret": True},
        "session_key": "agent:main:main",
    }
    original_json = json.dumps(data)
    assert redact_data(data) == data | {
        "env": {"DB_PASSWORD": "[REDACTED]", "HOME": "/home/a", "TOKEN": "$TOKEN"},
        "argv": ["tool", "--password", "[REDACTED]", "token=[REDACTED]"],
        "headers": [{"name": "Authorization", "value": "[REDACTED]"}, {"Cookie": "[REDACTED]"}],
        "passwords": ["[REDACTED]", "[REDACTED]"],
    }
    assert json.dumps(data) == original_json


FRAGMENTS = [
    *map(fill_template, TEMPLATES),
    *"\"'\\\n =:,;&@[]{}$é\udc80",
    "password",
    "token",
    "Bearer ",
    BEGIN,
    END,
    RANDOM_TEXT,
    JWT,
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=8).map("".join))
def test_redaction_is_idempotent(text):
    redacted_text = redact_text(text)
    assert redact_text(redacted_text) == redacted_text
    assert has_secret(text) == (redacted_text != text)


@settings(max_examples=300)
@given(st.text(max_size=30), st.sampled_from(TEMPLATES), st.text(max_size=30))
def test_adjacent_line_does_not_hide_secret(preceding_line, template, next_line):
    assert SECRET not in redact_text(f"{preceding_line}\n{fill_template(template)}\n{next_line}")


@pytest.mark.parametrize(
    ("text", "max_length", "line"),
    [
        (" two\r\n  lines ", 20, "two lines"),
        ("word " * 1000, 10, "word word…"),
        (f"password={SECRET} ok", 40, "password=[REDACTED] ok"),
        (f"got {RANDOM_TEXT}", 12, "got [REDACT…"),
        (" " * 145 + RANDOM_TEXT, 20, "[REDACTED-BLOB]"),
    ],
    ids=["lines", "long", "secret", "secret at the cut", "secret at the end of what is read"],
)
def test_redacts_line_before_truncating(text, max_length, line):
    assert redact_line(text, max_length) == line


@pytest.mark.parametrize(
    ("text", "expected"), [(f"password={SECRET}", True), (JWT, True), ("A redacted [note].", False)]
)
def test_detects_secret_or_marker(text, expected):
    assert has_secret_or_marker(text) is has_secret_or_marker(redact_text(text)) is expected
