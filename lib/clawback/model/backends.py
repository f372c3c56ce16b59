"""The three model backends (a command, a provider, the host's own model), and the classification of their errors."""

import os
import re
import subprocess
import threading
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Protocol

lazy import litellm
lazy import openai

from clawback.config.loading import load_config
from clawback.config.schema import ModelConfig
from clawback.core.context import Context
from clawback.core.processes import kill_group_on_sigterm, kill_process_group
from clawback.host.paths import get_plugin_address_path
from clawback.host.settings import load_user_environment
from clawback.model.errors import NoModelError
from clawback.text.redaction import REDACTION_MARKER, redact_line
from clawback.text.strings import compile_lazily
lazy from clawback.host import gateway
lazy from clawback.host.gateway import Completion, Usage

ACE_DEFAULT_MODEL = "bedrock/us.anthropic.claude-sonnet-4-20250514-v1:0"
BEDROCK_KEY = "AWS_BEARER_TOKEN_BEDROCK"
# Without these, LiteLLM downloads its tables and searches for a .env file.
_LITELLM_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_REFUSAL_FINISH_REASONS = ("content_filter", "refusal", "guardrail_intervened")
_litellm_import_lock = threading.Lock()

_MAX_MESSAGE_CHARS = 4000
# A command has no HTTP status, the host does not always forward it, and 400 and 500 are unspecific.
_MESSAGE_PATTERNS_BY_STATUS = {
    401: compile_lazily(
        r"unauthori[sz]ed|authentication|\b(invalid|incorrect|missing|no)[\w -]{0,12}(api[ _-]?key|credentials)", re.I
    ),
    429: compile_lazily(r"rate[ _-]?limit|too many requests|overloaded|resource_exhausted", re.I),
    503: compile_lazily(r"connection (refused|error)|ECONNREFUSED|ENOTFOUND", re.I),
    413: compile_lazily(r"context[ _](length|window|overflow)|prompt is too long", re.I),
}
# Providers report these under statuses that otherwise mean a bad key (403), a rate limit (429) or a bad request (400).
_MODERATION_REFUSAL = compile_lazily(
    r"content[ _-]?(filter|policy|management policy)|moderation|\bflagged\b|usage polic|safety system"
    r"|prohibited_content|(finish|stop)[ _]reason\W+(refusal|safety|sensitive)",
    re.I,
)
_EXHAUSTED_QUOTA = compile_lazily(
    r"credit balance|insufficient[ _](quota|credits|funds|balance)|exceeded your current quota"
    r"|quota (exceeded|exhausted)|(usage|spend(ing)?|billing[ _]hard|key)[ _]limit|budget has been exceeded",
    re.I,
)
_SHORT_TERM_QUOTA = compile_lazily(r"per[ _]?(minute|second)|retry in \d", re.I)  # Google's wording of a rate limit
_EMPTY_RESPONSE = compile_lazily(
    r"\b(no|empty|missing) ['`]?choices|returned empty output|ended without finish_reason", re.I
)


@dataclass(frozen=True)
class ModelRequest:
    prompt: str
    purpose: str
    model: str | None
    timeout: float
    answer_tokens: int


@dataclass
class BackendError(Exception):
    message: str
    is_outage: bool = False  # every other input would fail too
    is_retryable: bool = False
    retry_after: float = 0
    is_billed: bool = False  # the model may have processed the prompt

    def __str__(self) -> str:
        return self.message


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def has_answer_limit(self) -> bool:
        """Whether the backend applies `ModelRequest.answer_tokens`."""

    def complete_prompt(self, request: ModelRequest) -> Completion:
        """Send `request` once and return its completion. Raise BackendError on failure."""


def choose_backend(ctx: Context, model_name: str | None = None) -> Backend:
    """Return the first configured of: a provider's `model_name`, `model.command`, a provider, and the host's model."""
    config = load_config(ctx).model
    if config.command and not model_name:
        return CommandBackend(config.command)
    environment = load_user_environment(ctx.state_dir)
    if model_name := model_name or config.name or environment.get("ACE_MODEL"):
        return ProviderBackend(model_name, config, environment)
    if get_plugin_address_path(ctx).exists():
        return HostBackend(ctx)
    if BEDROCK_KEY in environment and find_spec("litellm"):
        return ProviderBackend(ACE_DEFAULT_MODEL, config, environment)
    raise NoModelError(
        "No model is set up. Run `clawback install` and start the gateway to use the agent's own, "
        f"or set model.command or model.name in {ctx.config_path}."
    )


def is_model_available(ctx: Context) -> bool:
    """Return whether a backend is configured and `ctx.dry_run` is false. The backend is not contacted."""
    try:
        choose_backend(ctx)
    except NoModelError:
        return False
    return not ctx.dry_run


@dataclass(frozen=True)
class HostBackend:
    """The agent's own model, through the plugin. It needs no key."""

    ctx: Context
    name: str = "the agent's model"
    has_answer_limit = True

    def complete_prompt(self, request: ModelRequest) -> Completion:
        try:
            return gateway.request_completion(
                self.ctx, request.prompt, max_tokens=request.answer_tokens, timeout=request.timeout
            )
        except gateway.ProviderError as error:
            raise classify_backend_error("The host's model", str(error), error.status) from error
        except gateway.OutcomeUnknownError as error:
            raise BackendError(str(error), is_retryable=True, is_billed=True) from error
        except gateway.GatewayError as error:
            raise BackendError(str(error), is_outage=True) from error


@dataclass(frozen=True)
class CommandBackend:
    """A program that reads the prompt from stdin and writes the answer to stdout."""

    argv: list[str]
    has_answer_limit = False

    @property
    def name(self) -> str:
        return os.path.basename(self.argv[0])

    def complete_prompt(self, request: ModelRequest) -> Completion:
        with self._start_process(request) as process, kill_group_on_sigterm(process.pid):
            try:
                stdout, stderr = process.communicate(request.prompt.encode(), request.timeout)
            except subprocess.TimeoutExpired as error:
                raise build_timeout_error("model.command", request) from error
            finally:
                if process.returncode is None:
                    kill_process_group(process.pid)  # This includes the children of a wrapper script.
        if process.returncode:
            last_lines = (stderr.strip() or stdout.strip()).decode(errors="replace").splitlines()[-3:]
            raise classify_backend_error("model.command", " ".join([f"exit code {process.returncode}.", *last_lines]))
        return Completion(stdout.decode(errors="replace"), request.model or self.name, None)

    def _start_process(self, request: ModelRequest) -> subprocess.Popen[bytes]:
        argv = [os.path.expanduser(self.argv[0]), *self.argv[1:]]
        env = os.environ | {"CLAWBACK_PURPOSE": request.purpose, "CLAWBACK_MODEL": request.model or ""}
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, process_group=0)
        except OSError as error:
            message = f"model.command cannot be started ({argv[0]}: {error.strerror}). Give the program's full path."
            raise BackendError(message, is_outage=True) from error


@dataclass(frozen=True)
class ProviderBackend:
    """A provider's model through LiteLLM, configured by the environment variables that ACE reads."""

    name: str
    config: ModelConfig
    environment: dict[str, str] = field(repr=False)
    has_answer_limit = True

    def complete_prompt(self, request: ModelRequest) -> Completion:
        self._load_litellm()
        model, api_key = request.model or self.name, None
        try:
            api_key = self._get_api_key(model if "/" in model else litellm.get_llm_provider(model)[1])
            response = litellm.completion(
                model=model,
                messages=[{"role": "user", "content": request.prompt}],
                api_key=api_key,
                api_base=self.config.api_base,
                max_tokens=request.answer_tokens,
                timeout=request.timeout,
                max_retries=0,
            )
        except openai.APITimeoutError as error:  # LiteLLM's exceptions derive from OpenAI's.
            raise build_timeout_error(model, request) from error
        except openai.OpenAIError as error:
            raise _convert_provider_error(model, api_key, error) from error
        if not response.choices:
            raise _build_empty_response_error(model, "empty `choices`")
        choice, token_usage = response.choices[0], response.usage
        refusal = getattr(choice.message, "refusal", None)
        if refusal or choice.finish_reason in _REFUSAL_FINISH_REASONS:
            cause = redact_line(refusal or f"finish reason {choice.finish_reason}", 300)
            raise replace(_build_refusal_error(model, cause), is_billed=True)
        usage = Usage(
            token_usage.prompt_tokens, token_usage.completion_tokens, response._hidden_params.get("response_cost")
        )
        is_truncated = choice.finish_reason == "length"
        return Completion(
            choice.message.content or "", model, usage if token_usage.total_tokens else None, is_truncated
        )

    def _get_api_key(self, model_or_provider: str) -> str | None:
        """Return the API key for `model_or_provider`, or else the proxy key. Other providers' keys are never used."""
        provider = model_or_provider.partition("/")[0].upper()
        variable_name = BEDROCK_KEY if provider == "BEDROCK" else f"{provider}_API_KEY"
        return next(
            filter(None, map(self.environment.get, (variable_name, "LITELLM_API_KEY", "SPH_LITELLM_KEY"))), None
        )

    def _load_litellm(self) -> None:
        with _litellm_import_lock:
            # LiteLLM reads regions, endpoints and further keys only from the environment, some of them on import.
            os.environ.update(self.environment | _LITELLM_ENVIRONMENT)
            try:
                litellm.suppress_debug_info = True  # It would print to stdout. This also resolves the lazy import.
            except ModuleNotFoundError as error:
                message = f"{self.name} needs LiteLLM. Run `pip install '.[provider]'` in your clone of Clawback."
                raise BackendError(message, is_outage=True) from error


def _convert_provider_error(model: str, api_key: str | None, error: Exception) -> BackendError:
    message = str(error).replace(api_key, REDACTION_MARKER) if api_key else str(error)
    if "LLM Provider NOT provided" in message:
        return BackendError(f"{model!r} names no known provider. Write the model as provider/model.", is_outage=True)
    retry_after_header = (getattr(error, "litellm_response_headers", None) or {}).get("retry-after", "")
    retry_after = float(retry_after_header) if retry_after_header.replace(".", "", 1).isdecimal() else 0
    return classify_backend_error(model, message, getattr(error, "status_code", None), retry_after)


def classify_backend_error(
    source: str, message: str, status: int | None = None, retry_after: float = 0
) -> BackendError:
    """Classify a failure of the backend named `source` by its `message` and its HTTP `status`."""
    message, cause = message[:_MAX_MESSAGE_CHARS], redact_line(message, 300).rstrip(".")
    if _MODERATION_REFUSAL().search(message):
        return _build_refusal_error(source, cause)
    if status == 402 or (_EXHAUSTED_QUOTA().search(message) and not _SHORT_TERM_QUOTA().search(message)):
        error_message = f"{source} has no quota or credit left ({cause}). Check the account's billing."
        return BackendError(error_message, is_outage=True)
    if _EMPTY_RESPONSE().search(message):
        return _build_empty_response_error(source, cause)
    if status in (None, 400, 500):
        status = next(
            (code for code, pattern in _MESSAGE_PATTERNS_BY_STATUS.items() if pattern().search(message)), status
        )
    match status:
        case 401 | 403:
            return BackendError(f"{source} has a missing or rejected key ({cause}). Check the key.", is_outage=True)
        case 404:
            error_message = f"{source} is not available ({cause}). Check the model's name and the account."
            return BackendError(error_message, is_outage=True)
        case 429:
            error_message = f"{source} is at its rate limit ({cause}). Try again later."
            return BackendError(error_message, is_outage=True, is_retryable=True, retry_after=retry_after)
        case int() if status > 500:
            error_message = f"{source} is unavailable ({cause})."
            return BackendError(error_message, is_outage=True, is_retryable=True, retry_after=retry_after)
    is_retryable = status in (None, 408, 409, 500)
    return BackendError(f"{source} failed ({cause}).", is_retryable=is_retryable, retry_after=retry_after)


def build_timeout_error(source: str, request: ModelRequest) -> BackendError:
    error_hint = "For a slow model, increase model.timeoutSeconds."
    return BackendError(f"{source} timed out after {request.timeout:.3g} s. {error_hint}", is_billed=True)


def _build_refusal_error(source: str, cause: str) -> BackendError:
    """Return a non-retryable, input-specific error for a content policy refusal by `source`."""
    return BackendError(f"{source} refused this input under its content policy ({cause}).")


def _build_empty_response_error(source: str, cause: str) -> BackendError:
    return BackendError(f"{source} returned no answer ({cause}).", is_retryable=True, is_billed=True)
