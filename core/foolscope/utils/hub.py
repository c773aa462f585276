"""Downloads from the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from foolscope.errors import FoolscopeError, get_first_line


@contextmanager
def wrap_download_errors(name: str) -> Iterator[None]:
    """Convert any exception into a FoolscopeError that names the model `name`.

    The Hub client and its HTTP library share no exception base class.
    """
    try:
        yield
    except FoolscopeError:
        raise
    except Exception as error:
        raise FoolscopeError(f"{name}: could not be downloaded or loaded. {get_first_line(error)}") from error


def download_file(repo: str, filename: str, revision: str | None = None) -> Path:
    """Return the local path of `filename` in `repo`. If `revision` is a commit, a cached file needs no request."""
    with wrap_download_errors(repo):
        return Path(hf_hub_download(repo, filename, revision=revision))


def load_cached_first[T](load: Callable[..., T]) -> T:
    """Call `load(local_files_only=True)`, and if a file is missing, `load(local_files_only=False)`.

    With no network, transformers retries each optional file for minutes before it uses its cache. `load` must read
    the weights last, so that an interrupted download fails the first call and is completed by the second.
    """
    try:
        return load(local_files_only=True)
    except (OSError, ValueError):
        return load(local_files_only=False)


def hide_loading_bars() -> None:
    """Disable transformers' progress bar for reading weights. Its own setting would also hide the download bars."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **options | {"disable": True}))
