"""Parse a Bash command line into its simple commands, with tree-sitter.

The parser resolves quoting, `cd`, `NAME=value`, heredocs, `$(...)`, `bash -c`, `eval`, and wrappers such as `sudo`. It
expands no variables or aliases. A line that exceeds a limit sets `ParsedLine.exceeded_limit`.
"""

import posixpath
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace
lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

type TextGetter = Callable[[Node], str]


_MAX_SEGMENT_TOKENS = 1000
_MAX_LINE_TOKENS = 200_000
_MAX_NESTING_DEPTH = 32
_TRUNCATED_STATEMENT_TOKENS = 64
_MAX_INLINE_LITERAL = 40
_PLACEHOLDER = "\ue000([0-9]{1,7})\ue001"  # private-use characters, which the grammar reads as part of a word

_CODE_TOKEN = (
    r"(?s)(?P<escape>\\.)|(?P<literal>\$'(?:[^'\\]|\\.)*+'?|'[^']*+'?)|(?P<comment>(?<![^\s;&|(])#[^\n]*+)"
    r"|(?P<heredoc>(?<!<)<<(?P<dash>-?)[ \t]*+(?P<delimiter>(?:'[^'\n]*+'|\"[^\"\n]*+\"|[^\s;&|<>()'\"])++))"
    r"|(?P<separator>&&|\|\||;(?![;&])|\n)|(?P<continuation>\|&?\s*+)"
    r"|(?P<open>\$?\(\(|[$<>]\(|[\"`(])|(?P<close>\))"
    r"|(?<![^\s;&|(])(?:(?P<begin>if|for|while|until|case|select|\{|\[\[)|(?P<end>fi|done|esac|\}|\]\]))(?![^\s;&|)])"
    r"|;;&?|[$&<>{}\[\]]"
)
_STRING_TOKEN = r"(?s)(?P<text>(?:[^\"\\$`]|\\.|\$(?!\())++)|(?P<open>\$\(\(?|`)|(?P<close>\")"
_HEREDOC_SUBSTITUTION = r"(?s)\\.|`([^`]*+)`|\$\((?!\()((?:[^()]|\([^()]*+\))*+)"

SHELLS = frozenset({"bash", "sh", "zsh", "dash", "ksh", "ash", "fish"})

# Programs that execute their remaining arguments, each with its options that take a value.
_WRAPPER_VALUE_OPTIONS = {
    "sudo": ("-u", "-g", "-h", "-p", "-C", "-D", "-R", "-T", "-U", "--user", "--group", "--chdir"),
    "doas": ("-u", "-C"),
    "env": ("-u", "-C", "--unset", "--chdir"),
    "timeout": ("-s", "-k", "--signal", "--kill-after"),
    "gtimeout": ("-s", "-k", "--signal", "--kill-after"),
    "nice": ("-n", "--adjustment"),
    "ionice": ("-c", "-n"),
    "stdbuf": ("-i", "-o", "-e"),
    "time": ("-f", "-o"),
    "xargs": ("-I", "-n", "-P", "-L", "-d", "-E", "-s", "-a"),
    "watch": ("-n", "--interval"),
    "exec": ("-a",),
    **dict.fromkeys(("nohup", "setsid", "command", "builtin", "noglob", "caffeinate"), ()),
}
_EXECUTOR_PROGRAMS = SHELLS.union(_WRAPPER_VALUE_OPTIONS, ["eval"])
_SIMPLE_COMMAND_TYPES = frozenset(
    {"command", "declaration_command", "unset_command", "variable_assignment", "test_command"}
)
_OPERATORS = {"&&": "&&", "||": "||", "|": "|", "|&": "|", "&": "&", ";": ";"}
_SUBSTITUTION_TYPES = ("command_substitution", "process_substitution")
_QUOTED_PART = r"""(?s)'([^']*+)'|"((?:[^"\\]|\\.)*+)"|\\(.)"""
_READ_BYTES = 1024

SHORT_LINE_CHARACTERS = 2000  # the grammar parses any line of this length in milliseconds
MAX_LINE_CHARACTERS = 1_000_000
MAX_COMMANDS = 5000
MAX_WRAPPER_DEPTH = 8
PARSE_TIMEOUT_SECONDS = 0.5
_WRAPPER_LIMIT = f"{MAX_WRAPPER_DEPTH} nested wrappers or shells"


class ShellCommand(Struct, frozen=True, gc=False):
    words: tuple[str, ...]  # without quotes, wrappers or redirections; empty for a bare assignment
    raw_words: tuple[str, ...]  # `words` with their original quoting
    operator: str = ""  # the operator before the command: "", ";", "&&", "||", "|" or "&"
    env: tuple[str, ...] = ()  # NAME=value
    wrappers: tuple[str, ...] = ()  # sudo, env, timeout, bash (for `bash -c`), ...
    redirects: tuple[str, ...] = ()  # such as "2>/dev/null" and ">out.txt"
    cwd: str = ""  # the directory that results from the preceding `cd` commands
    is_nested: bool = False  # inside a substitution, so it does not set the line's exit status
    stdin: str = ""  # the text of its heredoc or here-string
    loops: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the variable and the values of each enclosing `for` loop

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2] if self.words else ""


class ParsedLine(Struct, frozen=True):
    commands: tuple[ShellCommand, ...]
    exceeded_limit: str = ""  # if set, the line was too large to analyse, and `commands` may lack some that it runs


def parse_commands(line: str) -> tuple[ShellCommand, ...]:
    """Return the commands of `line` in source order. For invalid syntax, return those that the parser recovers."""
    return parse_command_line(line).commands


def parse_command_line(line: str) -> ParsedLine:
    """Return the commands of a Bash line, and the limit that it exceeds, if any."""
    return (_parse_short_line if len(line) <= SHORT_LINE_CHARACTERS else _parse_long_line)(line)


def _parse_line_uncached(line: str) -> ParsedLine:
    parser = _LineParser()
    commands = parser.parse_script(line[:MAX_LINE_CHARACTERS], 0)
    if len(line) > MAX_LINE_CHARACTERS:
        return ParsedLine(tuple(commands), f"{MAX_LINE_CHARACTERS:,} characters")
    return ParsedLine(tuple(commands), parser.exceeded_limit)


_parse_short_line = lru_cache(maxsize=128)(_parse_line_uncached)


_parse_long_line = lru_cache(maxsize=4)(_parse_line_uncached)


class _LineParser:
    """Parses one line, and the scripts nested in it, within one budget of commands and CPU time."""

    def __init__(self) -> None:
        self.exceeded_limit = ""
        self._command_count = 0
        self._deadline = 0.0  # in thread CPU time; set once there is more than one short script to parse

    def parse_script(self, script: str, depth: int) -> list[ShellCommand]:
        if depth > MAX_WRAPPER_DEPTH:
            self.exceeded_limit = _WRAPPER_LIMIT
            return []
        is_short = len(script) <= SHORT_LINE_CHARACTERS
        if depth or not is_short:
            self._deadline = self._deadline or time.thread_time() + PARSE_TIMEOUT_SECONDS
        if is_short:
            root = _get_parser().parse(script.encode("utf-8", "replace")).root_node
            return self._collect_commands(root, _get_node_text, "(" in script or "`" in script, "", "", depth)[0]
        return self._parse_segments(_Segmenter(script), depth)

    def _parse_segments(self, segmenter: _Segmenter, depth: int) -> list[ShellCommand]:
        commands: list[ShellCommand] = []
        cwd, has_error = "", False
        for index, segment in enumerate(segmenter):
            source = segment.text.encode("utf-8", "replace")
            if (root := self._parse_before_deadline(source)) is None:
                break
            has_error = has_error or root.has_error
            if index and has_error:
                self.exceeded_limit = f"{_MAX_SEGMENT_TOKENS:,} syntax tokens in one statement"

            def get_text(node: Node, source: bytes = source) -> str:
                return segmenter.restore_literals(source[node.start_byte : node.end_byte].decode("utf-8", "replace"))

            operator = segment.operator.replace("\n", ";")
            segment_commands, cwd = self._collect_commands(root, get_text, True, operator, cwd, depth)
            commands += segment_commands
            for script in takewhile(lambda _: not self._is_budget_exhausted(), dict.fromkeys(segment.substitutions)):
                commands += [
                    replace(command, is_nested=True, cwd=posixpath.join(cwd, command.cwd) if command.cwd else cwd)
                    for command in self.parse_script(script, depth + 1)
                ]
        self.exceeded_limit = segmenter.exceeded_limit or self.exceeded_limit
        return commands

    def _parse_before_deadline(self, source: bytes) -> Node | None:
        def read_source(offset: int, _point: object) -> bytes:
            return b"" if self._is_budget_exhausted() else source[offset : offset + _READ_BYTES]

        root = _get_parser().parse(read_source).root_node
        return None if self._is_budget_exhausted() else root

    def _is_budget_exhausted(self) -> bool:
        if self._command_count >= MAX_COMMANDS:
            self.exceeded_limit = f"{MAX_COMMANDS:,} commands"
        elif self._deadline and time.thread_time() > self._deadline:
            self.exceeded_limit = f"{PARSE_TIMEOUT_SECONDS} s of CPU time"
        else:
            return False
        return True

    def _collect_commands(
        self, root_node: Node, get_text: TextGetter, has_substitutions: bool, operator: str, cwd: str, depth: int
    ) -> tuple[list[ShellCommand], str]:
        """Return the commands under `root_node`, and the working directory after them."""
        commands: list[ShellCommand] = []
        subshells: list[tuple[int, str]] = []  # the end offset of each, and the working directory outside it
        loops: list[tuple[int, tuple[str, tuple[str, ...]]]] = []  # the end offset of each, its variable and values
        # The grammar attaches redirections to a whole list or pipeline, so they are passed down to its last command.
        stack: list[tuple[Node, bool, list[Node]]] = [(root_node, False, [])]
        while stack:
            node, is_nested, redirects = stack.pop()
            node_type, children = node.type, node.children
            while subshells and subshells[-1][0] <= node.start_byte:
                cwd = subshells.pop()[1]
            while loops and loops[-1][0] <= node.start_byte:
                loops.pop()
            if node_type in _SIMPLE_COMMAND_TYPES:
                if self._deadline and self._is_budget_exhausted():
                    break
                self._command_count += 1
                command = _build_command(node, get_text, redirects, operator, cwd, is_nested)
                command = replace(command, loops=tuple(loop for _, loop in loops)) if loops else command
                commands += self._unwrap_command(command, depth) if command.program in _EXECUTOR_PROGRAMS else [command]
                if command.program in ("cd", "pushd") and not is_nested:
                    cwd = posixpath.normpath(posixpath.join(cwd, command.words[-1] if command.words[1:] else "~"))
                operator = ";"
                if has_substitutions:
                    values = (
                        child.children[-1] if child.type in _SIMPLE_COMMAND_TYPES else child
                        for child in reversed(children)
                    )
                    stack += [(value, is_nested, []) for value in values if value.child_count]
            elif not children:
                operator = _OPERATORS.get(node_type, operator) if commands else operator
            elif node_type == "redirected_statement":
                stack += [
                    (child, is_nested, [])
                    for child in children[:0:-1]
                    if has_substitutions or child.type != "file_redirect"
                ]
                stack.append((children[0], is_nested, children[1:] + redirects))
            else:
                if node_type == "subshell":
                    subshells.append((node.end_byte, cwd))
                elif node_type == "for_statement" and (variable := node.child_by_field_name("variable")):
                    loop_values = tuple(_unquote_word(get_text(item)) for item in node.children_by_field_name("value"))
                    loops.append((node.end_byte, (get_text(variable), loop_values)))
                is_nested = is_nested or node_type in _SUBSTITUTION_TYPES
                stack.append((children[-1], is_nested, redirects))
                stack += [(child, is_nested, []) for child in children[-2::-1]]
        return commands, subshells[0][1] if subshells else cwd

    def _unwrap_command(self, command: ShellCommand, depth: int) -> list[ShellCommand]:
        while command.program in _WRAPPER_VALUE_OPTIONS and (start_index := _find_wrapped_command_index(command)):
            if len(command.wrappers) == MAX_WRAPPER_DEPTH:
                self.exceeded_limit = _WRAPPER_LIMIT
                break
            env = tuple(word for word in command.words[1:start_index] if _is_assignment(word))
            command = replace(
                command,
                words=command.words[start_index:],
                raw_words=command.raw_words[start_index:],
                env=command.env + env,
                wrappers=(*command.wrappers, command.program),
            )
        script = _get_inline_script(command)
        inner_commands = [
            replace(
                inner_command,
                operator=inner_command.operator or command.operator,
                env=command.env + inner_command.env,
                wrappers=(*command.wrappers, command.program, *inner_command.wrappers),
                redirects=inner_command.redirects + command.redirects,
                cwd=posixpath.join(command.cwd, inner_command.cwd) if inner_command.cwd else command.cwd,
                is_nested=command.is_nested or inner_command.is_nested,
                loops=command.loops + inner_command.loops,
            )
            for inner_command in (self.parse_script(script, depth + 1) if script else ())
        ]
        return inner_commands or [command]


def _build_command(
    node: Node, get_text: TextGetter, outer_redirects: list[Node], operator: str, cwd: str, is_nested: bool
) -> ShellCommand:
    raw_words: list[str] = []
    env: list[str] = []
    redirects: list[str] = []
    stdin, parts = "", ([node] if node.type == "variable_assignment" else node.children) + outer_redirects
    for part in parts:
        node_type = part.type
        if node_type == "variable_assignment" and not raw_words:
            env.append(_unquote_word(get_text(part)))
        elif node_type == "file_redirect":
            # Words after the target, as in `git 2>/dev/null push`, are arguments.
            token_texts = [get_text(child) for child in part.children]
            token_count = 3 if token_texts[0].isdigit() else 2
            redirects.append(_unquote_word("".join(token_texts[:token_count])))
            raw_words += token_texts[token_count:]
        elif node_type == "heredoc_redirect":
            stdin = "".join(get_text(child) for child in part.children if child.type == "heredoc_body")
            parts += part.children_by_field_name("argument") + part.children_by_field_name("redirect")
        elif node_type == "herestring_redirect":
            stdin = _unquote_word(get_text(part.children[-1]))
        elif node_type != "comment" and (text := get_text(part)):
            raw_words.append(text)
    words = tuple(map(_unquote_word, raw_words))
    return ShellCommand(words, tuple(raw_words), operator, tuple(env), (), tuple(redirects), cwd, is_nested, stdin)


def _find_wrapped_command_index(command: ShellCommand) -> int:
    """Return the index of the first word of the wrapped command, or 0 if there is none, as in `command -v git`."""
    words, index = command.words, 1
    if command.program == "command" and words[1:2] in (("-v",), ("-V",)):
        return 0
    while index < len(words) and (words[index].startswith("-") or _is_assignment(words[index])):
        index += 2 if words[index] in _WRAPPER_VALUE_OPTIONS[command.program] else 1
    index += command.program.endswith("timeout")
    return index if index < len(words) else 0


def _get_inline_script(command: ShellCommand) -> str:
    """Return the script that `command` passes to `bash -c`, `bash <<EOF` or `eval`, or an empty string."""
    if command.program == "eval":
        return " ".join(command.words[1:])
    if command.program in SHELLS:
        for option, script in zip(command.words[1:], command.words[2:], strict=False):
            if re.fullmatch(r"-[a-z]{0,4}c[a-z]{0,4}", option):
                return script
        return command.stdin if all(word.startswith("-") for word in command.words[1:]) else ""
    return ""


def _is_assignment(word: str) -> bool:
    name, separator, _ = word.partition("=")
    return bool(separator) and name.isidentifier()


def _unquote_word(word: str) -> str:
    if "'" not in word and '"' not in word and "\\" not in word:
        return word
    quote, content = word[0], word[1:-1]
    if quote in "'\"" and word[-1] == quote:
        needs_no_unescaping = quote not in content and (quote == "'" or "\\\\" not in content)
        if needs_no_unescaping or (quote == '"' and content.startswith("$(") and content.endswith(")")):
            return content
    # shlex takes quadratic time on a long word.
    return re.sub(_QUOTED_PART, _unquote_part, word[1:] if word.startswith("$'") else word)


def _unquote_part(match: re.Match[str]) -> str:
    single_quoted_text, double_quoted_text, escaped_character = match.groups("")
    return single_quoted_text or escaped_character or re.sub(r'\\(["\\])', r"\1", double_quoted_text)


def _get_node_text(node: Node) -> str:
    return (node.text or b"").decode("utf-8", "replace")


@cache
def _get_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@dataclass(slots=True)
class _Segment:
    text: str
    operator: str = ""  # the operator between the previous segment and this one
    token_count: int = 0
    is_top_level: bool = True  # it starts outside every compound command
    substitutions: list[str] = field(default_factory=list)  # the scripts that its heredocs expand


class _Segmenter:
    """Split a long `line` into segments in linear time. After iteration, `exceeded_limit` names any limit reached.

    The grammar takes quadratic time and memory on long pipelines, heredocs and invalid syntax. Long literals are
    therefore replaced by placeholders, and no segment has more than `_MAX_SEGMENT_TOKENS` tokens.
    """

    def __init__(self, line: str) -> None:
        self.exceeded_limit = ""
        self._line = line.replace("\ue000", "\ufffd")
        self._literals: list[str] = []
        self._position = self._compound_depth = 0
        self._openers: list[str] = []
        self._heredocs: list[re.Match[str]] = []  # heredocs whose body starts after the next newline
        self._fragments: list[str] = []
        self._statement = _Segment("")

    def __iter__(self) -> Iterator[_Segment]:
        pending_statements: list[_Segment] = []
        token_count = 0
        for statement in self._split_statements():
            while pending_statements and token_count + statement.token_count > _MAX_SEGMENT_TOKENS:
                boundaries = [
                    index for index, segment in enumerate([*pending_statements, statement]) if segment.is_top_level
                ]
                split_index = max(boundaries, default=0) or len(pending_statements)
                yield _join_statements(pending_statements[:split_index])
                del pending_statements[:split_index]
                token_count = sum(segment.token_count for segment in pending_statements)
            pending_statements.append(statement)
            token_count += statement.token_count
        yield _join_statements(pending_statements)

    def restore_literals(self, text: str) -> str:
        """Return `text`, a part of a segment, with its placeholders expanded."""
        return re.sub(_PLACEHOLDER, lambda match: self._literals[int(match[1])], text) if "\ue000" in text else text

    def _split_statements(self) -> Iterator[_Segment]:
        code_token, string_token = re.compile(_CODE_TOKEN), re.compile(_STRING_TOKEN)
        for _ in range(_MAX_LINE_TOKENS):
            is_in_string = self._openers[-1:] == ['"']
            token = (string_token if is_in_string else code_token).search(self._line, self._position)
            if token is None:
                self._fragments.append(self._line[self._position :])
                break
            preceding_text, self._position = self._line[self._position : token.start()], token.end()
            is_boundary = token.lastgroup == "separator" and self._openers.count("(") == len(self._openers)
            text = self._read_token(token)
            self._statement.token_count += 1
            if not is_boundary or self._heredocs:
                self._fragments.append(preceding_text + text)
            elif preceding_text.strip() or any(map(str.strip, self._fragments)):
                self._fragments.append(preceding_text + text.removesuffix(token[0]))
                yield self._end_statement(token[0])
            else:  # a blank line or a comment
                self._fragments, self._statement.token_count = [], 0
            if len(self._openers) > _MAX_NESTING_DEPTH:
                self.exceeded_limit = f"{_MAX_NESTING_DEPTH} levels of nesting"
                self._fragments += [":", *(")" if opener.endswith("(") else opener for opener in self._openers[::-1])]
                break
        else:
            self.exceeded_limit = f"{_MAX_LINE_TOKENS:,} syntax tokens"
        yield self._end_statement("")

    def _end_statement(self, operator: str) -> _Segment:
        statement, fragments = self._statement, self._fragments
        if statement.token_count > _MAX_SEGMENT_TOKENS:
            self.exceeded_limit = f"{_MAX_SEGMENT_TOKENS:,} syntax tokens in one statement"
            # It is parsed alone, because the truncation breaks its syntax.
            fragments, statement.token_count = fragments[:_TRUNCATED_STATEMENT_TOKENS], _MAX_SEGMENT_TOKENS + 1
        statement.text = "".join(fragments)
        self._statement = _Segment("", operator, is_top_level=not (self._compound_depth or self._openers))
        self._fragments = []
        return statement

    def _read_token(self, token: re.Match[str]) -> str:
        """Update the nesting state, and return the text that represents `token` in its segment."""
        text, innermost_opener = token[0], "".join(self._openers[-1:])
        match token.lastgroup:
            case "comment":
                return ""
            case "text":
                return self._store_literal(text)
            case "literal" if len(text) > _MAX_INLINE_LITERAL:
                content_start = text.index("'") + 1
                return f"{text[:content_start]}{self._store_literal(text[content_start:].removesuffix("'"))}'"
            case "heredoc" if "((" not in innermost_opener:  # in arithmetic, `<<` is the shift operator
                self._heredocs.append(token)
            case "open" if text == innermost_opener == "`":
                self._openers.pop()
            case "open":
                self._openers += ["(", text] if text.endswith("((") else [text]
            case "close" if innermost_opener not in ("", "`"):
                self._openers.pop()
            case "begin" | "end":
                self._compound_depth = max(0, self._compound_depth + (1 if token.lastgroup == "begin" else -1))
            case "separator" | "continuation" if self._heredocs and "\n" in text:
                first_line = text[: text.index("\n") + 1]
                self._position = token.start() + len(first_line)
                return first_line + self._read_heredoc_bodies()
        return text

    def _read_heredoc_bodies(self) -> str:
        parts = []
        for heredoc in self._heredocs:
            delimiter = re.sub(r"""['"\\]""", "", heredoc["delimiter"])
            body_end, next_position = self._find_delimiter(delimiter, allow_tabs=bool(heredoc["dash"]))
            body, self._position = self._line[self._position : body_end], next_position
            if delimiter == heredoc["delimiter"] and ("$(" in body or "`" in body):
                scripts = (
                    backquoted_script or parenthesized_script
                    for backquoted_script, parenthesized_script in re.findall(_HEREDOC_SUBSTITUTION, body)
                )
                self._statement.substitutions += filter(None, scripts)
            self._literals.append(body.removesuffix("\n"))
            parts.append(f"\ue000{len(self._literals) - 1}\ue001\n{delimiter}\n")
        self._heredocs.clear()
        return "".join(parts)

    def _find_delimiter(self, delimiter: str, *, allow_tabs: bool) -> tuple[int, int]:
        """Return the offsets of the line that equals `delimiter` and of the next line."""
        line_start = self._position
        while line_start < len(self._line):
            line_end = self._line.find("\n", line_start) + 1 or len(self._line)
            line = self._line[line_start:line_end].rstrip("\r\n")
            if (line.lstrip("\t") if allow_tabs else line) == delimiter:
                return line_start, line_end
            line_start = line_end
        return line_start, line_start

    def _store_literal(self, text: str) -> str:
        if len(text) <= _MAX_INLINE_LITERAL:
            return text
        self._literals.append(text)
        return f"\ue000{len(self._literals) - 1}\ue001"


def _join_statements(statements: list[_Segment]) -> _Segment:
    first_statement, *remaining_statements = statements
    text = first_statement.text + "".join(statement.operator + statement.text for statement in remaining_statements)
    scripts = [script for statement in statements for script in statement.substitutions]
    return _Segment(text, first_statement.operator, substitutions=scripts)
