"""Find the output line that states the cause of a failure, its Pattern-Key (`area.symptom`) and its signature.

The key phrases are English. A failure in another language gets the key `shell.nonzero-exit`, except that a missing
program is recognized by its exit code.
"""

import re
from collections.abc import Iterator
lazy from http import HTTPStatus

from msgspec import Struct

from clawback.evidence.calls import FETCH_TOOLS, extract_powershell_error, get_basename, get_url_host
from clawback.text.strings import build_word_set, compute_digest
from clawback.turns import Call

# The first row that has a phrase of the line determines the key. `|` separates phrases.
_KEY_PHRASES = (
    ("shell.command-not-found", "command not found|not recognized as an internal|executable file not found"),
    ("shell.command-not-found", "name of a cmdlet"),
    ("shell.glob-no-match", "no matches found|bad pattern:"),
    ("fs.no-such-file", "no such file|enoent|file not found|file does not exist|path does not exist|path not found"),
    ("fs.no-such-file", "directory does not exist|can't cd to|cannot find path"),
    ("auth.rejected", "(publickey"),
    ("fs.permission-denied", "permission denied|eacces|operation not permitted|read-only file system"),
    ("deps.module-not-found", "no module named|cannot find module|cannot find package|module not found"),
    ("deps.module-not-found", "modulenotfound|module_not_found|no required module|missing go.sum|cannot load such"),
    ("deps.version-conflict", "eresolve|conflicting dependencies|resolutionimpossible|version solving failed"),
    ("build.test-failure", "assertionerror|assertion failed"),
    ("build.type-error", "error ts|mismatched types|incompatible type"),
    ("vcs.merge-conflict", "merge conflict|conflict (|unmerged"),
    ("shell.syntax-error", "syntax error near|syntax error: |parse error near|unexpected eof while|bad substitution"),
    ("shell.syntax-error", "unmatched '|unmatched \"|event not found|valid statement separator"),
    ("api.schema-mismatch", "invalid_request_error"),
    ("shell.bad-usage", "usage:|unknown option|unknown flag|unknown shorthand|unknown switch|unknown command"),
    ("shell.bad-usage", "unknown arg|unknown subcommand|unknown primary|unknown predicate|unknown json field"),
    ("shell.bad-usage", "unrecognized option|unrecognized arg|unrecognized subcommand|illegal option|invalid option"),
    ("shell.bad-usage", "bad option|no such option|no such command|no such subcommand|unexpected argument"),
    ("shell.bad-usage", "not a git command|invalid choice|invalid command code|flag provided but not|required flag"),
    ("shell.bad-usage", "arguments are required|missing argument|missing operand|missing required arg|arg(s)"),
    ("shell.bad-usage", "requires an argument|missing script|script not found|no rule to make target"),
    ("shell.bad-usage", "parameter cannot be found|cannot bind parameter"),
    ("config.missing-env", "unbound variable|environment variable|parameter not set|is not set|must be set"),
    ("config.invalid-json", "jsondecodeerror|invalid json|not valid json|in json at|jq: parse error"),
    ("net.connection-refused", "connection refused|econnrefused|failed to connect|couldn't connect|cannot connect to"),
    ("net.host-not-found", "could not resolve host|enotfound |name or service not known|name resolution"),
    ("net.host-not-found", "err_name_not_resolved|eai_again"),
    ("net.connection-refused", "err_connection_refused"),
    ("net.timeout", "_timed_out|0ms exceeded"),
    ("net.timeout", "etimedout|timed out|timeout exceeded|deadline exceeded"),
    ("net.port-in-use", "eaddrinuse|address already in use|port is already"),
    ("net.tls-error", "certificate|err_cert_|err_ssl_"),
    ("api.rate-limit", "rate limit|rate_limit|too many requests"),
    ("api.overloaded", "overloaded|service unavailable|bad gateway"),
    ("auth.missing-scope", "required scope|insufficient scope|insufficient_scope|missing scope"),
    ("auth.token-expired", "token expired|token has expired|expired token|token is expired|expiredtoken"),
    ("auth.rejected", "unauthorized|authentication|bad credentials|invalid api key|incorrect api key|not logged in"),
    ("auth.rejected", "invalid_api_key"),
    ("api.missing-endpoint", "http 404|404 not found|error: 404|(404)"),
    ("deps.npm-error", "npm err"),
    ("runtime.syntax-error", "syntaxerror"),
    ("runtime.type-error", "typeerror"),
    ("runtime.exception", "exception|panic"),
    ("vcs.fatal-error", "fatal:"),
)
# Phrases that apply only to a tool's error message. In a command's output they have other meanings.
_TOOL_KEY_PHRASES = (
    ("fs.stale-read", "modified since|not been read|must read the file"),
    ("fs.edit-mismatch", "the exact text|to replace|occurrences of|no changes made|no changes to make|expected lines"),
    ("fs.edit-mismatch", "oldstring"),
    ("fs.file-too-large", "file content (|file too large|file is too large"),
    ("api.schema-mismatch", 'validation failed|validation error|validationerror|parameter "|invalid arguments'),
)
# These apply to a tool's message if no other row does.
_TOOL_FALLBACK_PHRASES = (
    ("net.unreachable", "fetch failed|net::err_|econnreset|socket hang up"),
    ("config.missing-env", "not configured|no api key|missing api key|_api_key"),
)
_HTTP_STATUS_KEYS = {
    401: "auth.rejected",
    403: "api.forbidden",
    404: "api.missing-endpoint",
    410: "api.missing-endpoint",
    429: "api.rate-limit",
    **dict.fromkeys((502, 503, 504), "api.overloaded"),
}
_COMMAND_PHRASE_TABLE = [(phrase, key) for key, phrases in _KEY_PHRASES for phrase in phrases.split("|")]
_TOOL_PHRASE_TABLE = [
    (phrase, key)
    for key, phrases in (*_TOOL_KEY_PHRASES, *_KEY_PHRASES, *_TOOL_FALLBACK_PHRASES)
    for phrase in phrases.split("|")
]

_MAX_LINE_LENGTH = 600
_MAX_LINES_PER_MARKER = 8

# Markers are lowercase, and are searched in this order because a log can contain the weaker ones incidentally.
_UNAMBIGUOUS_MARKERS = (
    *("command not found", "no matches found", "name of a cmdlet"),
    *("no module named", "cannot find module", "cannot find package", "no required module", "missing go.sum"),
)
_TEST_FAILURE_MARKERS = ("--- fail", "(fail)", " fail  ", "\nnot ok ", "... failed\n")
_ERROR_LABEL_MARKERS = ("error", "fatal", "panic", "exception", "err!")
_STRONG_MARKERS = ("no such", "denied", "unknown ", "unrecognized", "illegal", "usage:")
_WEAK_MARKERS = (
    *(*_STRONG_MARKERS[:-1], "not found", "invalid", "cannot", "can't", "could not", "unable", "refused", "rejected"),
    *("missing", "required", "not permitted", "unbound", "usage:", "error", "fail", "timed out"),
)
_ERROR_LABEL = (
    r"(?i)(?:error|fatal|panic|exception)(?: ?\[\w+\]| [a-z]+\d+)?:|^(?:npm |\W{0,4})(?:error|err!|fatal) |panicked at"
)
# `file.go:12:5: message`, the compiler and linter format, optionally after a task runner's label.
_SOURCE_LOCATION = r"\.\w{1,5}:\d+(?::\d+:?|:) (?=\S)(?!\w*[Ww]arning)"
_SOURCE_LOCATION_PREFIX = r"(?:\S+ )?[^\s:]+"
# Warnings, stack frames, quoted source, and the generic failure lines of task runners.
_UNINFORMATIVE_LINE = (
    r"(?i)exited (?:with|\()|exit (?:code|status)|task failed|run failed|script failed|lifecycle|\*\*\* \["
    r"|^npm (?:error|err!)(?: (?:code|path|errno|syscall|command|workspace|location|a complete log)\b|$)"
    r"|^(?:warn|npm warn|at |throw |raise |[$>] |\d+ \|)|aborting due to|could not compile|failed to push some"
    r"|\b0 (?:err|fail)|\bpassed\b"
)
_SHELL_PREFIX = r"^(?:(?:\S*/)?(?:ba|z|da|k)?sh|\(eval\)):(?: ?(?:eval|-c):)?(?: line \d+:| ?\d+:)? ?"

# `bash: ligne 1: jq : commande introuvable`: in every locale, the program name precedes the error.
_LOCALIZED_SHELL_ERROR = r"(?:\S*/|-)?bash ?[:：] ?(?:[^:：]{0,12}\d[^:：]{0,4}[:：] ?)?([^\s:：]+)\s?[:：][^:：]+"
_EXIT_COMMAND_NOT_FOUND = 127

# For these keys the signature includes the file name. For all others, paths are ignored.
_FILE_SPECIFIC_KEYS = ("fs.no-such-file", "fs.permission-denied", "deps.module-not-found")
# For these keys the signature omits the message, whose wording depends on the host.
_MESSAGE_INDEPENDENT_KEYS = ("shell.timeout", "fs.file-too-large", "api.rate-limit", "api.overloaded")
_VOLATILE_VALUE = (
    r"(?P<url>\b[a-z]{2,10}://\S+)"
    r"|(?P<path>(?<![^'\"`(=:])(?:[^'\"`(=:/\\]*+[/\\][^'\"`:,;(]*|[\w.-]+\.[a-z]{1,4}(?=[:(]\d)))"
    r"|\b(?:(?P<code>[A-Z]{1,4}\d{3,5}\b)|[0-9a-f]{8}-[0-9a-f-]{27}|(?=[a-f]*\d)[0-9a-f]{7,}\b|tmp[\w.]{6,}"
    r"|\d[\w.]*|[A-Za-z_]+\d(?:\d\d|\d*[A-Za-z]+\d)\w*)"
)
_MODULE_NAME = r"(?:module named|find module|find package|provides package|providing package) ['\"]?([^\s'\";]+)"
_DATE_NAMES = build_word_set("Mon Tue Wed Thu Fri Sat Sun Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec")
_STATUS_CODE_PREFIXES = build_word_set("HTTP http error: Error: Error status status: code code:")


class Cause(Struct, frozen=True, gc=False):
    """A Pattern-Key and the output line from which it was derived."""

    key: str
    line: str  # not yet redacted


def find_command_cause(text: str, exit_code: int | None = None) -> Cause:
    """Return the cause in `text`, the output of a failed command. The default is its last line."""
    cause = _find_cause_by_marker(text, _WEAK_MARKERS) or _build_cause(
        text.rpartition("\n")[2].strip()[:_MAX_LINE_LENGTH]
    )
    if exit_code == 0 and cause.key == "shell.nonzero-exit":
        return find_message_cause(cause.line if "+ CategoryInfo" in text else text, "runtime.error")
    if exit_code == _EXIT_COMMAND_NOT_FOUND and cause.key == "shell.nonzero-exit":
        shell_error = re.fullmatch(_LOCALIZED_SHELL_ERROR, cause.line)
        if shell_error and "/" not in shell_error[1]:
            return Cause("shell.command-not-found", cause.line)
    return cause


def find_message_cause(text: str, default_key: str) -> Cause:
    """Return the cause in `text`, the error message of a tool or provider, whose first line states it."""
    line = _read_message_line(text, 0)
    if fetch_error := re.match(r"(?:Error: )?(Web fetch failed \((\d{3})\))", line):
        # Omit the response body, which is external content and differs between pages.
        status_code = int(fetch_error[2])
        reason = f": {HTTPStatus(status_code).phrase}" if status_code in HTTPStatus else ""
        return Cause(_get_http_status_key(status_code), fetch_error[1] + reason)
    if line == "{":  # an indented JSON object with no message field
        line = " ".join(text[:_MAX_LINE_LENGTH].split())
    if re.fullmatch(r"(?i)(?:error: )?(?:tool \S+ not found|no such tool available.*|unknown tool.*)", line):
        return Cause("api.unknown-tool", line)
    return Cause(find_pattern_key(line, is_tool_message=True) or default_key, line)


def find_pattern_key(line: str, *, is_tool_message: bool = False) -> str:
    """Return the key of the first table phrase in `line`, or "". `is_tool_message` adds the tool table."""
    lowercase_line = line.lower()
    for phrase, key in _TOOL_PHRASE_TABLE if is_tool_message else _COMMAND_PHRASE_TABLE:
        if phrase in lowercase_line:
            return key
    return ""


def _get_http_status_key(status_code: int) -> str:
    return _HTTP_STATUS_KEYS.get(status_code, "api.http-error")


def has_error_text(text: str) -> bool:
    """Return whether `text` contains an error marker, for a command whose exit status is masked."""
    return (
        _find_cause_by_marker(text, _STRONG_MARKERS) is not None
        or re.search(r"\b[1-9]\d* fail|\bFAIL", text) is not None
    )


def strip_shell_prefix(line: str) -> str:
    """Remove a host-dependent prefix such as `/bin/bash: line 3: ` from `line`."""
    return re.sub(_SHELL_PREFIX, "", line) if "sh:" in line or line.startswith("(") else line


def _find_cause_by_marker(text: str, fallback_markers: tuple[str, ...]) -> Cause | None:
    if line := extract_powershell_error(text):
        return _build_cause(line[:_MAX_LINE_LENGTH])
    if line := _extract_python_exception(text):
        pattern_key = find_pattern_key(line)
        return Cause(
            pattern_key
            if pattern_key and not pattern_key.startswith(("runtime.", "vcs."))
            else "runtime.python-exception",
            line,
        )
    lowercase_text = text.encode("ascii", "replace").lower().decode()  # preserves offsets, unlike str.lower
    for line in _find_marker_lines(_UNAMBIGUOUS_MARKERS, text, lowercase_text):
        return _build_cause(line)
    for line in _find_marker_lines(("CONFLICT (",), text, text):
        return _build_cause(line)
    for line in (
        *_find_marker_lines(("FAILED ", "FAIL: "), text, text, 1),
        *_find_marker_lines(_TEST_FAILURE_MARKERS, text, lowercase_text, 1),
    ):
        if "::" in line or "test" in lowercase_text or "(fail)" in line or line.startswith(("---", "not ok")):
            return Cause("build.test-failure", line)
    for line in _find_marker_lines(_ERROR_LABEL_MARKERS, text, lowercase_text):
        if re.search(_ERROR_LABEL, line) and not re.search(_UNINFORMATIVE_LINE, line):
            return _build_cause(line, "build.check-failure" if re.search(_SOURCE_LOCATION, line) else "")
    if location_match := re.search(_SOURCE_LOCATION, text):
        line_start = text.rfind("\n", 0, location_match.start()) + 1
        if re.fullmatch(
            _SOURCE_LOCATION_PREFIX, text[max(line_start, location_match.start() - 300) : location_match.start()]
        ):
            return Cause("build.check-failure", _read_message_line(text, line_start))
    for line in _find_marker_lines(fallback_markers, text, lowercase_text):
        if not re.search(_UNINFORMATIVE_LINE, line):
            return _build_cause(line)
    return None


def _build_cause(line: str, default_key: str = "") -> Cause:
    if line.endswith(": not found") and re.fullmatch(r"\S+: (?:line )?\d+: \S+: not found", line):  # dash, busybox
        return Cause("shell.command-not-found", line)
    return Cause(find_pattern_key(line) or default_key or "shell.nonzero-exit", line)


def _extract_python_exception(text: str) -> str:
    frame_offset = text.rfind('  File "')
    match = re.search(r"(?m)\n([A-Za-z_][\w.]*(?::.*)?)$", text[frame_offset:]) if frame_offset >= 0 else None
    return match[1][:_MAX_LINE_LENGTH] if match else ""


def _find_marker_lines(
    markers: tuple[str, ...], text: str, search_text: str, max_lines: int = _MAX_LINES_PER_MARKER
) -> Iterator[str]:
    for marker in markers:
        if marker in search_text:
            offset = search_text.find(marker)
            for _ in range(max_lines):
                yield _read_message_line(text, text.rfind("\n", 0, offset + 1) + 1)
                line_end = text.find("\n", offset + 1)
                if line_end < 0 or (offset := search_text.find(marker, line_end)) < 0:
                    break


def _read_message_line(text: str, start_offset: int) -> str:
    """Return the line at `start_offset`, joined with the next line if it is a message header."""
    line, _, remaining_text = text[start_offset : start_offset + _MAX_LINE_LENGTH].partition("\n")
    line = line.strip()
    is_continued = line.endswith(":") or " validation error" in line
    return " ".join([line, *remaining_text.strip().splitlines()[:1]]) if is_continued else line


def compute_signature(cause: Cause, goal: str, path: str = "", exit_code: int | None = None, site: str = "") -> str:
    """Return a hash that identifies a failure regardless of directories, process ids, times and host version.

    `goal` is that of the failed command, `path` is a file tool's target, and `site` is from `get_failed_site`.
    """
    pattern_key, line = cause.key, strip_shell_prefix(cause.line)
    if pattern_key == "shell.command-not-found":
        signature_parts = [extract_missing_program(cause.line) or goal]
    elif pattern_key == "shell.glob-no-match":
        signature_parts = [glob_kind, goal] if (glob_kind := classify_glob(line)) == "*" else [glob_kind]
    elif pattern_key == "deps.module-not-found" and (module_match := re.search(_MODULE_NAME, line)):
        signature_parts = [get_basename(module_match[1]) if module_match[1].startswith(("/", ".")) else module_match[1]]
    elif pattern_key in _MESSAGE_INDEPENDENT_KEYS:
        signature_parts = [goal]
    elif pattern_key in _FILE_SPECIFIC_KEYS and path:
        signature_parts = [goal, _normalize_message(get_basename(path))]
    elif not line:
        signature_parts = [goal, str(exit_code)]
    else:
        line = line.replace(path, "/") if len(path) > 2 else line
        signature_parts = [goal, _normalize_message(line, keep_names=pattern_key in _FILE_SPECIFIC_KEYS)]
        if pattern_key.startswith("net."):  # a port identifies the service unless it is ephemeral
            signature_parts += [
                port for port in re.findall(r"(?:port |[a-z\]]:|\.\d{1,3}:)(\d{2,5})\b", line) if int(port) < 32768
            ]
    return compute_digest(
        "\n".join([pattern_key, *signature_parts, site] if site else [pattern_key, *signature_parts]), 12
    )


def get_failed_site(call: Call, cause: Cause) -> str:
    """Return the host that a web tool failed to load; empty if `cause` is a tool or argument error."""
    if call.tool in FETCH_TOOLS:
        is_site_error = not cause.key.startswith(("config.", "api.schema-mismatch", "api.unknown-tool"))
    else:
        is_site_error = (
            call.tool == "browser" and re.search(r"net::ERR_|page\.goto|[Nn]avigation", cause.line) is not None
        )
    return get_url_host(call) if is_site_error else ""


def extract_missing_program(line: str) -> str:
    """Return the program name in a "command not found" `line` of bash (any locale), zsh, dash or PowerShell."""
    match = (
        re.search(r"command not found: (\S+)", line)
        or re.search(r"(?<!\S)(\S+): (?:command )?not found", line)
        or re.search(r"The term '([^']+)' is not recognized", line)
        or re.fullmatch(_LOCALIZED_SHELL_ERROR, line)
    )
    return match[1] if match else ""


def classify_glob(line: str) -> str:
    """Return the kind of pattern in a "no matches found" `line`: "option", "[", "?" or "*"."""
    pattern = line.partition(": ")[2]
    return "option" if pattern.startswith("-") else next((wildcard for wildcard in "[?" if wildcard in pattern), "*")


def _normalize_message(text: str, *, keep_names: bool = False) -> str:
    """Replace the volatile values in `text`: paths, numbers, times and ids. `keep_names` retains file names."""

    def replace_value(match: re.Match[str]) -> str:
        if match.lastgroup == "url":
            return re.split(r"[/:?]", match[0].partition("//")[2].rpartition("@")[2])[0]
        if match.lastgroup == "path":
            return (
                _normalize_message(get_basename(match[0])) if keep_names and match[0] != get_basename(match[0]) else "/"
            )
        return match[0] if match.lastgroup == "code" else "0"

    words: list[str] = []
    previous_word = "status"
    for word in text.split():
        if word in _DATE_NAMES or words[-2:] == ["current", "branch"]:
            words.append("0")
        elif word.isalpha() or (previous_word in _STATUS_CODE_PREFIXES and re.fullmatch(r"[45]\d\d\W?", word)):
            words.append(word)
        else:
            words.append(re.sub(_VOLATILE_VALUE, replace_value, word))
        previous_word = word.lstrip("(")
    return re.sub(r"0(?:[\s:,./+-]+0)+", "0", " ".join(words)).rstrip(".")
