"""Files to and from visitors. They live in Gradio's upload directory, and nothing outside it is read.

Gradio's image input is not used: it converts some files wrongly, rejects others by their extension, and fetches URLs.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from gradio import FileData
from gradio.utils import get_upload_folder

from foolscope.errors import require
from foolscope.runs.io import MAX_MEGABYTES

MAX_UPLOAD_MEGABYTES = MAX_MEGABYTES  # of a run ZIP; photos have a lower limit of their own
_FILE_ROUTE = "/gradio_api/file="
_decoding_slots = threading.BoundedSemaphore(2)  # decoding a 12 MP photo takes about 200 MB


@contextmanager
def open_upload(location: str, *, delete: bool = True) -> Iterator[Path]:
    """Yield the path of an uploaded file. At most two are open at a time, which bounds the memory for decoding.

    Args:
        location: The path that the upload route returned, or the file's URL on this server. No URL is fetched.
        delete: Whether to delete the file afterwards. Otherwise Gradio deletes it when it expires.
    """
    _, route, quoted_path = location.partition(_FILE_ROUTE)
    path = Path(unquote(quoted_path) if route else location)
    directory = Path(get_upload_folder()).resolve()
    require(
        "\0" not in str(path) and path.resolve().parent.parent == directory and path.is_file(),
        "The file must be uploaded, and used within 10 minutes. The server fetches no URL and reads no other path.",
    )
    try:
        with _decoding_slots:
            yield path
    finally:
        if delete:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # another upload of the same bytes shares the directory
                path.parent.rmdir()


def create_download(file_name: str, content: bytes) -> FileData:
    """Write `content` to an unguessable path. Once an endpoint returns it, Gradio serves it by URL until it expires."""
    path = Path(get_upload_folder()) / secrets.token_hex(16) / Path(file_name).name
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return FileData(path=str(path), orig_name=path.name, size=len(content))
