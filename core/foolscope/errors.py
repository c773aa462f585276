"""Errors that a user can act on, each worded as one line."""

from pydantic_core import ValidationError

_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory")  # CUDA, MPS and the CPU raise RuntimeError
_MAX_CAUSE_LENGTH = 200


class FoolscopeError(Exception):
    """Invalid input. The message names the input and the cause, and is shown to the user unchanged."""


class GPUQuotaExceededError(FoolscopeError):
    """A shared GPU refused a job because the visitor's quota is used up."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if the message is empty."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def format_user_error(error: BaseException) -> str | None:
    """Return one line for an error caused by the input or the machine, or None for an internal error."""
    if isinstance(error, FoolscopeError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else get_first_line(error)
    if isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
        return "The device ran out of memory. Close other programs, or choose a smaller model."
    return None


def require(condition: object, message: str) -> None:
    """Raise `FoolscopeError(message)` if `condition` is false."""
    if not condition:
        raise FoolscopeError(message)


def create_parse_error(source: object, error: Exception) -> FoolscopeError:
    """Return the error for a failure to parse or validate the file `source`, naming the first invalid field."""
    cause = get_first_line(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        field_path = ".".join(map(str, details["loc"])) or "contents"
        cause = f"{field_path}: {details['msg']}"
    return FoolscopeError(f"{source}: damaged or invalid ({cause[:_MAX_CAUSE_LENGTH]}).")


def require_format(source: object, header: object, max_version: int) -> None:
    """Raise `FoolscopeError` unless `header["format"]`, read from the file `source`, is from 1 to `max_version`.

    Call it before reading any other field, since a newer format may change them all.
    """
    version = header.get("format") if isinstance(header, dict) else None
    if not isinstance(version, int) or version < 1:
        raise FoolscopeError(f"{source}: damaged or invalid (it states no format version).")
    require(version <= max_version, f"{source}: has format {version}, from a newer foolscope. Upgrade to open it.")
