"""Match each failure with the later call that fixes it.

A fix reaches the same goal in a reusable way, in the same conversation, within 3 turns, 30 calls and 10 commands. A
rerun, a code edit, a corrected typo, a diagnostic command and a bypassed refusal are not fixes, although all but the
diagnostic command satisfy `is_failure_resolved`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec import structs

from clawback.evidence.advice import NO_REUSABLE_FIX, FixProposal, OpenFailure
from clawback.evidence.calls import (
    READ_ONLY_PROGRAMS,
    SHELL_SETUP_PROGRAMS,
    SHELL_TOOLS,
    TOOL_FAMILIES,
    get_call_goal,
    get_command_line,
    get_target_path,
    list_invocations,
    select_main_invocation,
)
from clawback.evidence.command_fixes import (
    find_command_fix,
    has_invocation_succeeded,
    is_equivalent_install,
    is_failure_stale,
    is_same_operation,
)
from clawback.evidence.credentials import CredentialTracker
from clawback.evidence.failures import Failure, build_failure, build_provider_failure, diagnose_call
from clawback.evidence.outcomes import classify_outcome
from clawback.evidence.provenance import HistoryLoader, ProvenanceIndex, extract_command_values, extract_text_values
from clawback.evidence.tool_fixes import find_tool_fix, is_tool_failure_fixable
from clawback.turns import Call, StopStep, Turn

MAX_TURNS_UNTIL_FIX = 3  # equals `host.feed.CONTEXT_TURN_COUNT`
MAX_CALLS_UNTIL_FIX = 30
_WEB_READ_TOOLS = ("web_fetch", "web_search", "WebFetch", "WebSearch")
_WEB_TOOLS = (*_WEB_READ_TOOLS, "browser")
_UPLOAD_FLAGS = ("-X", "-d", "-F", "-T", "--request", "--data", "--json", "--form", "--upload", "--post", "--method")


def find_failures(
    turns: Iterable[Turn],
    load_turns_before: Callable[[Turn], Iterable[Turn]] | None = None,
    *,
    create_index: Callable[[HistoryLoader | None], ProvenanceIndex] = ProvenanceIndex,
) -> Iterator[Failure]:
    """Yield the failures in `turns` chronologically, each when it has a fix or its search window has expired.

    A failure in a `seen` turn is yielded again only if its fix is in a new turn. `load_turns_before` is called with the
    first turn, and only if a fix has a value to trace.
    """
    finder, conversation = FixFinder(), None
    pending_failures: deque[Failure] = deque()
    seen_turn_ids: deque[str] = deque(maxlen=MAX_TURNS_UNTIL_FIX)
    for turn in turns:
        if (turn.session, turn.conversation) != conversation:
            yield from pending_failures
            pending_failures.clear()
            load_history = partial(load_turns_before, turn) if load_turns_before and conversation is None else None
            finder = FixFinder(create_index(load_history))
            conversation = (turn.session, turn.conversation)
            seen_turn_ids.clear()
        if turn.seen:
            seen_turn_ids.append(turn.id)
        finder.begin_turn(turn)
        for step in turn.steps:
            if type(step) is Call:
                fixed_failures = finder.add_call(step)
                if (fixed_failures or finder.latest_failure) and not turn.seen:
                    pending_failures += [failure for failure in fixed_failures if failure.turn_id in seen_turn_ids]
                    pending_failures += [finder.latest_failure] if finder.latest_failure else []
            elif type(step) is StopStep and step.reason == "error" and not turn.seen:
                pending_failures.append(build_provider_failure(step, turn))
        while pending_failures and not finder.is_open(pending_failures[0]):
            yield pending_failures.popleft()
    yield from pending_failures


class FixFinder:
    """Tracks one conversation. Call `begin_turn` for each request and `add_call` for each completed call."""

    def __init__(self, provenance: ProvenanceIndex | None = None) -> None:
        self.latest_failure: Failure | None = None  # the failure of the last added call, if it failed
        self.provenance = provenance or ProvenanceIndex()
        self._turn: Turn | None = None
        self._is_external = False
        self._cwd = ""
        self._credentials = CredentialTracker()
        self._open_failures: list[tuple[Failure, OpenFailure]] = []

    def begin_turn(self, turn: Turn | None = None, *, is_external: bool = False, cwd: str = "") -> None:
        """Start `turn`, without reading its steps.

        Without a `turn`, the caller passes `is_external` and `cwd`, and adds the request to `provenance`.
        """
        self._open_failures = [entry for entry in self._open_failures if entry[1].turn_count < MAX_TURNS_UNTIL_FIX]
        for _, open_failure in self._open_failures:
            open_failure.turn_count += 1
            open_failure.is_clean = open_failure.is_clean and not self._is_external
        self._turn, self._is_external, self._cwd = turn, is_external, turn.cwd if turn else cwd
        if turn is not None:
            audience = turn.audience
            self._is_external = is_external or audience.is_external
            self.provenance.add_request(turn.request, audience)

    def add_call(self, call: Call) -> list[Failure]:
        """Return the earlier failures that `call` fixes, with `fix` set."""
        outcome = classify_outcome(call)
        self._credentials.observe_call(call, outcome == "success")
        fixed_failures = self._match_open_failures(call, outcome == "success") if self._open_failures else []
        self.latest_failure = self._track_failure(call) if outcome == "failure" else None
        self.provenance.add_call(call)
        return fixed_failures

    def is_open(self, failure: Failure) -> bool:
        """Return whether a later call can still fix `failure`."""
        return any(failure is candidate for candidate, _ in self._open_failures)

    def _track_failure(self, call: Call) -> Failure:
        diagnosis = diagnose_call(call)
        self._credentials.observe_failure(diagnosis)
        failure = build_failure(diagnosis, self._turn, self._credentials.redact_text)
        if self._is_external and self._turn is None:
            failure.speaker, failure.is_external = "other", True
        # A compiler or linter finding is fixed in the code, not in the call.
        is_code_finding = diagnosis.cause.key == "build.check-failure"
        if not is_code_finding and (diagnosis.failed_invocation or is_tool_failure_fixable(diagnosis)):
            self._open_failures.append((failure, OpenFailure(diagnosis, self._cwd)))
        return failure

    def _match_open_failures(self, call: Call, has_succeeded: bool) -> list[Failure]:
        fixed_failures, remaining_failures = [], []
        for failure, open_failure in self._open_failures:
            # A call in the same batch was issued before the failure was visible to the model.
            is_same_batch = (
                call.batch and not open_failure.turn_count and call.batch == open_failure.diagnosis.call.batch
            )
            proposal = _find_fix_proposal(open_failure, call) if has_succeeded and not is_same_batch else None
            if proposal is None:
                open_failure.add_call(call, has_succeeded)
                if open_failure.call_count < MAX_CALLS_UNTIL_FIX and not is_failure_stale(open_failure):
                    remaining_failures.append((failure, open_failure))
            elif proposal is not NO_REUSABLE_FIX and self._credentials.redact_text(proposal.advice) == proposal.advice:
                failure.fix = proposal.build_fix(call, open_failure.is_clean and not self._is_external)
                mark_fix_if_tainted(failure, self.provenance)
                fixed_failures.append(failure)
        self._open_failures = remaining_failures
        return fixed_failures


def mark_fix_if_tainted(failure: Failure, provenance: ProvenanceIndex) -> None:
    """Clear `failure.fix.clean` if the advice has a value that first appeared in external content."""
    fix = failure.fix
    if fix is None or not fix.clean:
        return
    traced_values = extract_text_values(fix.advice.replace(fix.trigger, "")) + extract_command_values(fix.added_values)
    # The name of a tool is not traced.
    traced_values = [value for value in traced_values if value.kind != "word" or value.text not in TOOL_FAMILIES]
    # The trigger quotes the error text, in which a server can have placed an address.
    attempt = failure.attempt.lower()
    traced_values += [
        value for value in extract_text_values(fix.trigger) if value.kind == "address" and value.text not in attempt
    ]
    if provenance.filter_external_values(list(dict.fromkeys(traced_values)), f"{fix.advice} {failure.goal}"):
        failure.fix = structs.replace(fix, clean=False)


def is_failure_resolved(failed_call: Call, later_calls: Iterable[Call]) -> bool:
    """Return whether one of `later_calls` reached the goal of `failed_call`, with or without a reusable fix."""
    open_failure = OpenFailure(diagnose_call(failed_call))
    for call in later_calls:
        if classify_outcome(call) in ("success", "benign"):
            if _has_reached_goal(open_failure, call) or _find_fix_proposal(open_failure, call) is not None:
                return True
            open_failure.successful_calls = [*open_failure.successful_calls[-MAX_CALLS_UNTIL_FIX:], call]
    return False


def are_failures_resolved(calls: Sequence[Call], failed_indexes: Iterable[int]) -> bool:
    """Return whether the failure at each of `failed_indexes` in `calls` is resolved by a later call."""
    return all(
        is_failure_resolved(calls[index], calls[index + 1 : index + 1 + MAX_CALLS_UNTIL_FIX])
        for index in failed_indexes
    )


def _find_fix_proposal(open_failure: OpenFailure, call: Call) -> FixProposal | None:
    find_fix = find_command_fix if open_failure.diagnosis.failed_invocation else find_tool_fix
    return find_fix(open_failure, call)


def _is_alternative_web_read(failed_call: Call, call: Call) -> bool:
    """Return whether `call` retrieves the URL of `failed_call` with another client, or replaces a failed web tool."""
    if failed_call.tool in _WEB_READ_TOOLS and call.tool in _WEB_TOOLS:
        return call.tool != "browser" or bool(_get_fetched_url(call))
    if failed_call.tool == call.tool:
        return False
    return bool(url := _get_fetched_url(failed_call)) and url == _get_fetched_url(call)


def _get_fetched_url(call: Call) -> str:
    """Return the URL that `call` reads, or an empty string if it has none or uploads data."""
    if call.tool in _WEB_TOOLS:
        return str(call.args.get("url") or call.args.get("targetUrl") or "")
    invocation = select_main_invocation(list_invocations(call))
    if (
        not invocation
        or invocation.command.program not in ("curl", "wget")
        or any(flag.startswith(_UPLOAD_FLAGS) for flag in invocation.flags)
    ):
        return ""
    return next((word for word in invocation.operands if "://" in word), "")


def _has_reached_goal(open_failure: OpenFailure, call: Call) -> bool:
    diagnosis = open_failure.diagnosis
    if _is_alternative_web_read(diagnosis.call, call):
        return True
    if failed_invocation := diagnosis.failed_invocation:
        if failed_invocation.command.program in SHELL_SETUP_PROGRAMS:  # a failed `cd` only prevented the main command
            failed_invocation = select_main_invocation(diagnosis.invocations) or failed_invocation
        is_read_only = failed_invocation.command.program in READ_ONLY_PROGRAMS
        if is_read_only and TOOL_FAMILIES.get(call.tool) in ("read", "search"):
            return True
        if is_read_only and diagnosis.cause.key == "fs.no-such-file":
            # The file was searched for in another directory.
            return get_call_goal(call) in (failed_invocation.goal, "find")
        retries = (
            invocation
            for invocation in list_invocations(call)
            if is_same_operation(diagnosis, failed_invocation, invocation)
            or is_equivalent_install(failed_invocation, invocation)
        )
        return any(has_invocation_succeeded(diagnosis, call, retry) for retry in retries)
    family, path = TOOL_FAMILIES.get(diagnosis.call.tool), get_target_path(diagnosis.call)
    if family == "shell":
        return call.tool in SHELL_TOOLS
    if family is None or not path:
        return get_call_goal(call) == get_call_goal(diagnosis.call)
    equivalent_families = ("edit", "write") if family in ("edit", "write") else ("read", "search", "write")
    if TOOL_FAMILIES.get(call.tool) in equivalent_families:
        return diagnosis.cause.key == "fs.no-such-file" or get_target_path(call) == path
    return "read" in equivalent_families and path in get_command_line(call)
