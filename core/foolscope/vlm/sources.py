"""Parsing `--judge` values. A source may hold an address or a local path; the name derived from it never does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from urllib.parse import urlsplit

from foolscope.constants import DEFAULT_JUDGE
from foolscope.errors import FoolscopeError, require
from foolscope.models.registry import JUDGES

API_KEY_VARIABLE = "FOOLSCOPE_JUDGE_API_KEY"
JUDGE_HELP = f"{', '.join(JUDGES)}, a Hub id, a directory or http://HOST:PORT/v1#MODEL. Repeatable."
MAX_JUDGES = 8
_URL_FORM = "A served judge has the form http://HOST:PORT/v1#MODEL"


@dataclass(frozen=True)
class ServedModel:
    """A model on an OpenAI-compatible server."""

    base_url: str
    model: str

    @property
    def name(self) -> str:
        """The name to store. Some servers identify a model by its file path, of which only the last part is kept."""
        return f"{PureWindowsPath(self.model).name} (served)"


def parse_served_model(source: str) -> ServedModel | None:
    """Parse `http://HOST:PORT/v1#MODEL`. Return None if `source` is not a URL."""
    if "://" not in source:
        require("#" not in source or Path(source).is_dir(), f"{_URL_FORM}; http:// is missing.")
        return None
    try:
        url = urlsplit(source)
        has_valid_address = bool(url.hostname) and url.port != 0
    except ValueError:
        raise FoolscopeError(f"{_URL_FORM}; HOST or PORT is invalid.") from None
    require(url.scheme in ("http", "https"), f"{_URL_FORM}; got the scheme {url.scheme!r}.")
    require(has_valid_address, f"{_URL_FORM}; HOST or PORT is invalid.")
    require(url.username is None and not url.query, f"{_URL_FORM}, with no query; put a key in {API_KEY_VARIABLE}.")
    require(url.fragment, f"{_URL_FORM}; #MODEL is missing. Quote the URL if the shell drops it.")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return ServedModel(f"{url.scheme}://{url.netloc}{path}", url.fragment)


def get_judge_name(source: str) -> str:
    """Return the name under which the judge at `source` is stored and shown, without loading it."""
    if served := parse_served_model(source):
        return served.name
    if source not in JUDGES and Path(source).is_dir():
        return f"{Path(source).resolve().name} (local)"
    return source


def validate_judge_sources(sources: Sequence[str] | None) -> list[str]:
    """Return `sources` without repeats, or the default judge if there are none. Their names must be distinct."""
    unique_sources = list(dict.fromkeys(sources or [DEFAULT_JUDGE]))
    require(len(unique_sources) <= MAX_JUDGES, f"At most {MAX_JUDGES} judges are allowed; got {len(unique_sources)}.")
    names = [get_judge_name(source) for source in unique_sources]
    for name in names:
        require(names.count(name) == 1, f"Two judges have the name {name!r}, so their results cannot be told apart.")
    return unique_sources
