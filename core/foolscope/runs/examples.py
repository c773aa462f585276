"""The finished runs that ship with foolscope."""

from functools import cache
from pathlib import Path

from foolscope.runs.io import open_run
from foolscope.runs.schema import Run, RunMetadata
from foolscope.utils.paths import CHECKPOINTS

_BENCHMARKED_SETTINGS = {"directions": "singular", "aim": "strength", "target": None}


@cache
def list_example_paths() -> dict[str, Path]:
    """Return the ZIP of each stored run, by name."""
    return {path.stem: path for path in sorted((CHECKPOINTS / "runs").glob("*.zip"))}


@cache
def load_example(name: str) -> Run:
    """Open the stored run `name`, a key of `list_example_paths`."""
    return open_run(list_example_paths()[name])


def list_benchmarked_examples(victim: str) -> list[RunMetadata]:
    """Return the stored untargeted universal runs on the model `victim` that have a rate, by recipe and access."""
    records = [load_example(name).record for name in list_example_paths() if name.startswith(f"universal_{victim}")]
    benchmarked = [
        record for record in records if record.measured and _BENCHMARKED_SETTINGS.items() <= record.settings.items()
    ]
    return sorted(benchmarked, key=lambda record: (record.settings["recipe"], record.settings["access"]))
