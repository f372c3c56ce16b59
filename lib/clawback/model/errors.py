"""The errors of a model call. Each class requires a different response from the caller."""

from clawback.core.errors import ClawbackError


class ModelError(ClawbackError):
    """The call returned no answer, so its input must not be marked as processed."""


class NoModelError(ModelError):
    """No backend is configured, or this is a dry run. Continue with the work that needs no model."""


class BudgetExhaustedError(ModelError):
    """The call would exceed `model.dailyTokens`. Stop, report the remaining work, and resume on another day."""


class ModelUnavailableError(ModelError):
    """The backend is unreachable or overloaded, or rejects the key, so every input would fail. Stop the run."""


class InputFailedError(ModelError):
    """A timeout, a refusal or an invalid answer. Other input may succeed, which `probe_model` tests."""


class AnswerTruncatedError(InputFailedError):
    """The answer reached a token limit, as a retry would. Split the input, or raise the limit."""
