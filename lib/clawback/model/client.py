"""The two functions that call a model. Both enforce the budget, redact the prompt, and validate the JSON answer."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from clawback.config.loading import load_config
from clawback.core.context import Context
from clawback.core.records import format_validation_error
from clawback.core.stdio import print_trace
from clawback.model.backends import Backend, BackendError, ModelRequest, choose_backend
from clawback.model.budget import COSTS, build_cost, charge_tokens, estimate_tokens, record_usage, reserve_tokens
from clawback.model.errors import AnswerTruncatedError, InputFailedError, ModelUnavailableError, NoModelError
from clawback.model.prompts import render_prompt, sanitize_prompt
from clawback.text.redaction import redact_text
lazy from clawback.host import gateway

ESTIMATED_ANSWER_TOKENS = 500
MIN_RUN_TOKENS = 5000  # The host adds its system prompt and tool descriptions to every agent run.
_CODE_BLOCK = re.compile(r"^```(?:json)?\s*\n(\{.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_JSON_DECODER = json.JSONDecoder(strict=False)  # Models often leave newlines in strings unescaped.


class AnswerParseError(ValueError):
    """The answer is invalid. The message is included in the retry prompt."""


class IncompleteJsonError(AnswerParseError):
    """The answer ends inside the JSON object."""


class InvalidReplyError(InputFailedError):
    """An agent run ended, and may have called its tools, but its reply `text` does not match the answer type."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(f"The run's reply cannot be used: {reason}.")
        self.text = text


def call_model[A: BaseModel](
    ctx: Context,
    prompt: str,
    answer_type: type[A],
    *,
    purpose: str,
    model: str | None = None,
    timeout: float | None = None,
    backend: Backend | None = None,
    answer_tokens: int | None = None,
) -> A:
    """Redact `prompt`, send it, and return the validated answer, or raise a ModelError. This is thread-safe.

    `prompt` describes the expected JSON. Every field of `answer_type` needs a default, as `{}` is always valid.
    `timeout` covers all retries. `model` overrides the configured one, except on the host backend.
    `answer_tokens` overrides `model.answerTokens`. An answer that reaches that limit is not retried.
    """
    if ctx.dry_run:
        raise NoModelError("Model calls are disabled with --dry-run.")
    config, backend = load_config(ctx).model, backend or choose_backend(ctx)
    prompt = sanitize_prompt(prompt)
    timeout = config.timeout_seconds if timeout is None else timeout
    request = ModelRequest(prompt, purpose, model, timeout, answer_tokens or config.answer_tokens)
    deadline, retry_count = time.monotonic() + timeout, 0
    while True:
        try:
            return _send_request(ctx, backend, request, answer_type)
        except IncompleteJsonError as error:
            error_hint = "Raise model.answerTokens, or the limit of model.command."
            raise AnswerTruncatedError(f"The model's answer cannot be used: {error}. {error_hint}") from error
        except AnswerParseError as error:
            failure = BackendError(f"The model's answer cannot be used: {error}.", is_retryable=True)
            request = replace(request, prompt=prompt + render_prompt(__file__, "retry.txt", problem=error))
            delay_seconds = 0.0
        except BackendError as error:
            failure = error
            delay_seconds = max(error.retry_after, config.retry_wait_seconds * 2**retry_count)
        remaining_seconds = deadline - time.monotonic() - delay_seconds
        if not failure.is_retryable or retry_count == config.retries or remaining_seconds <= 0:
            attempt_suffix = f" Failed after {retry_count + 1} attempts." if retry_count else ""
            error_type = ModelUnavailableError if failure.is_outage else InputFailedError
            raise error_type(redact_text(f"{failure}{attempt_suffix}")) from failure
        time.sleep(delay_seconds)
        request, retry_count = replace(request, timeout=remaining_seconds), retry_count + 1


def probe_model(ctx: Context, answer_type: type[BaseModel], *, backend: Backend | None = None) -> bool:
    """Return whether the model answers a trivial prompt. If so, a preceding InputFailedError was due to its input."""
    try:
        call_model(ctx, render_prompt(__file__, "probe.txt"), answer_type, purpose="probe", backend=backend)
    except InputFailedError, ModelUnavailableError:
        return False
    return True


def _send_request[A: BaseModel](ctx: Context, backend: Backend, request: ModelRequest, answer_type: type[A]) -> A:
    """Reserve tokens, send `request` to `backend` once, then charge and log the actual cost."""
    COSTS.check_format_version(ctx)  # before the call is billed
    reserved_tokens = estimate_tokens(request.prompt) + ESTIMATED_ANSWER_TOKENS
    reservation_day, start_time = reserve_tokens(ctx, reserved_tokens), time.monotonic()
    cost, model = build_cost(ctx, request.purpose, None, request.prompt, ""), backend.name
    try:
        completion = backend.complete_prompt(request)
        cost = build_cost(ctx, request.purpose, completion.usage, request.prompt, completion.text)
        model = completion.model
        if completion.is_truncated:
            raise IncompleteJsonError("completion truncated at the output token limit")
        return parse_answer(completion.text, answer_type)
    except (BackendError, AnswerParseError) as error:
        cost.failure = redact_text(str(error))
        if isinstance(error, BackendError) and not error.is_billed:
            cost.input_tokens = 0
        raise
    finally:
        cost.model, cost.seconds = model, round(time.monotonic() - start_time, 3)
        charge_tokens(ctx, reservation_day, cost.tokens - reserved_tokens)
        COSTS.append_records(ctx, cost, sync=False)
        print_trace(ctx, f"{request.purpose}: {model}, {cost.tokens} tokens, {cost.seconds} s. {cost.failure}")


def run_agent[A: BaseModel](
    ctx: Context,
    prompt: str,
    answer_type: type[A],
    *,
    tools: Sequence[str],
    key: str,
    timeout: float,
    purpose: str,
    max_tool_calls: int | None = None,
    resume: bool = False,
    hook_module: str | None = None,
) -> A:
    """Run the agent in an isolated session, restricted to `tools`. Return its validated, unredacted reply.

    A repeated idempotency `key` returns the first run's outcome. Pass `resume` then, to skip the budget check.
    No tool was called after BudgetExhaustedError, GatewayUnavailableError (also raised in a dry run) or ProviderError.
    Tools may have been called after OutcomeUnknownError, InvalidReplyError or any other GatewayError.
    """
    if ctx.dry_run:
        raise gateway.GatewayUnavailableError("Agent runs are disabled with --dry-run.")
    COSTS.check_format_version(ctx)  # before the run is billed
    prompt = sanitize_prompt(prompt)
    estimated_tokens = estimate_tokens(prompt) + MIN_RUN_TOKENS
    reservation_day = None if resume else reserve_tokens(ctx, estimated_tokens)
    try:
        result = gateway.run_isolated_agent(
            ctx, prompt, tools=tools, key=key, timeout=timeout, max_tool_calls=max_tool_calls, hook_module=hook_module
        )
        record_usage(ctx, result.usage, purpose=purpose, prompt=prompt, answer=result.text)
    except gateway.OutcomeUnknownError:
        # The host reports no usage for an aborted run.
        record_usage(ctx, gateway.Usage(estimated_tokens, 0), purpose=purpose)
        raise
    finally:
        if reservation_day:
            charge_tokens(ctx, reservation_day, -estimated_tokens)
    try:
        return parse_answer(result.text, answer_type)
    except AnswerParseError as error:
        raise InvalidReplyError(str(error), redact_text(result.text)) from error


def parse_answer[A: BaseModel](text: str, answer_type: type[A]) -> A:
    """Validate the single JSON object in `text`, which may be surrounded by reasoning, a code block or a sentence."""
    if not text.lstrip().startswith("{"):
        text = text.rpartition("</think>")[2]
    if code_block := _CODE_BLOCK.search(text):
        text = code_block[1]
    start_offset = text.find("{")
    if start_offset < 0:
        raise AnswerParseError("it holds no JSON object")
    try:
        value, end_offset = _JSON_DECODER.raw_decode(text, start_offset)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _is_at_end_of_text(error):
            raise IncompleteJsonError("completion truncated inside the JSON object") from error
        raise AnswerParseError(f"it is not valid JSON ({error})") from error
    if "{" in text[end_offset:]:
        raise AnswerParseError("it holds more than one JSON object")
    # Without this check, `{"error": "overloaded"}` would validate as an empty answer.
    aliases = {name: field.alias or name for name, field in answer_type.model_fields.items()}
    if value and aliases and value.keys().isdisjoint([*aliases, *aliases.values()]):
        raise AnswerParseError(f"it has none of the keys {', '.join(aliases.values())}")
    try:
        return answer_type.model_validate(value)
    except ValidationError as error:
        raise AnswerParseError(format_validation_error(error)) from error


def _is_at_end_of_text(error: json.JSONDecodeError) -> bool:
    """Return whether only an unterminated string, or the start of a literal or number, follows `error.pos`."""
    remainder = error.doc[error.pos :].strip()
    return error.msg.startswith("Unterminated string") or re.fullmatch(r"[\w\\.+-]{0,6}", remainder) is not None
