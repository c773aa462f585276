"""50 visitors at once on a server that this script starts on loopback, 10 of them attacking 12 MP photos. Linux only.

python benchmarks/load.py [--quick] [--tiny]

Exits 1 if a result is lost or is of another visitor's photo, or if the server's peak memory exceeds 6 GB.
"""

import argparse
import io
import itertools
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import httpx2 as httpx
import numpy as np
from PIL import Image

from foolscope.constants import TARGET_EPS
from foolscope.data.samples import SAMPLE_DIRECTORY

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
run_server = import_module("chromium").run_server
connect_over_http = import_module("ui_client").connect_over_http

VISITOR_COUNT = 50
JOB_COUNT = 10
PHOTO_SIZE = (4000, 3000)
MAX_GIGABYTES = 6
MAX_SECONDS = 1800
THINK_SECONDS = 5
TABS = ("target", "stress", "how", "camera", "universal")


def read_peak_gigabytes(process_id: int) -> float:
    """Return the peak resident memory of a process."""
    lines = Path(f"/proc/{process_id}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9


def create_photo(index: int) -> bytes:
    """Return a 12 MP JPEG that differs for each `index`."""
    buffer = io.BytesIO()
    with Image.open(sorted(SAMPLE_DIRECTORY.glob("*.png"))[index]) as sample:
        sample.resize(PHOTO_SIZE).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def hold_stream(client: Any, finished: threading.Event) -> None:
    """Keep the visitor's stream open, as a page does."""

    def read_stream() -> None:
        try:
            for _ in client.stream_outputs("/watch_session", client.token):
                pass
        except httpx.TransportError:
            if not finished.is_set():  # otherwise the server was stopped on purpose
                raise

    threading.Thread(target=read_stream, daemon=True).start()


def browse_tabs(url: str, index: int, finished: threading.Event) -> list[float]:
    """Switch tabs every `THINK_SECONDS` until `finished`, and return the seconds that each switch took."""
    client = connect_over_http(url)
    hold_stream(client, finished)
    finished.wait(THINK_SECONDS * index / (VISITOR_COUNT - JOB_COUNT))
    seconds = []
    for tab in itertools.islice(itertools.cycle(TABS), MAX_SECONDS // THINK_SECONDS):
        started_at = time.perf_counter()
        client.do("tab", value=tab)
        seconds.append(time.perf_counter() - started_at)
        if client.state["tab"] != tab or "Your run" in client.text("equation"):
            raise RuntimeError(f"Visitor {index} was shown another visitor's state.")
        if finished.wait(THINK_SECONDS):
            break
    return seconds


def attack_own_photo(url: str, photo: bytes, steps: str, finished: threading.Event) -> bytes:
    """Upload `photo`, run the default attack on it, and return the downloaded PNG."""
    client = connect_over_http(url, poll_interval=0.5)
    hold_stream(client, finished)
    client.do("tab", value="target")
    client.do("pick", "source", "photo.jpg", file=client.upload(photo))
    client.set(steps=steps).do("start")
    client.wait_until(lambda: not client.state["running"], MAX_SECONDS)
    if "Done." not in client.text("start"):
        raise RuntimeError(client.text("notice", "start"))
    png = client.export("photo")
    client.wait_until_idle()
    return png


def is_result_of(png: bytes, photo: bytes) -> bool:
    """Return whether `png` is `photo` with a change of at most the default ε."""
    result, source = (np.asarray(Image.open(io.BytesIO(data)), dtype=np.int16) for data in (png, photo))
    return result.shape == source.shape and 0 < int(np.abs(result - source).max()) <= TARGET_EPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Two refinement steps for each attack.")
    parser.add_argument("--tiny", action="store_true", help="Tiny models, to measure the server alone.")
    arguments = parser.parse_args()
    steps = "2" if arguments.quick else ""
    photos = [create_photo(index) for index in range(JOB_COUNT)]
    finished = threading.Event()
    with (
        tempfile.TemporaryDirectory() as directory,
        ThreadPoolExecutor(VISITOR_COUNT) as pool,
        run_server(tiny=arguments.tiny, GRADIO_TEMP_DIR=directory) as (url, server),
    ):
        started_at = time.perf_counter()
        browsers = [pool.submit(browse_tabs, url, index, finished) for index in range(VISITOR_COUNT - JOB_COUNT)]
        jobs = [pool.submit(attack_own_photo, url, photo, steps, finished) for photo in photos]
        try:
            results = [job.result(started_at + MAX_SECONDS - time.perf_counter()) for job in jobs]
        finally:
            finished.set()
        total_seconds = time.perf_counter() - started_at
        latencies = [seconds for browser in browsers for seconds in browser.result()]
        peak_gigabytes = read_peak_gigabytes(server.pid)
    correct_count = sum(map(is_result_of, results, photos))
    print(f"{correct_count} of {JOB_COUNT} results were of the visitor's own photo, after {total_seconds:.0f} s.")
    print(f"Peak memory: {peak_gigabytes:.1f} GB.")
    print(
        f"{len(latencies)} tab switches: median {median(latencies):.3f} s, "
        f"95th percentile {quantiles(latencies, n=20)[-1]:.3f} s."
    )
    sys.exit(correct_count < JOB_COUNT or peak_gigabytes > MAX_GIGABYTES)


if __name__ == "__main__":
    main()
