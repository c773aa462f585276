"""The sample photos that ship with foolscope."""

from functools import cache

from foolscope.data.images import UInt8Image, are_images_equal, load_photo
from foolscope.utils.paths import ASSETS

SAMPLE_DIRECTORY = ASSETS / "samples"
DEFAULT_SAMPLE = "macaw"


@cache
def load_samples() -> dict[str, UInt8Image]:
    """Return each sample by name, as uint8 of shape (3, 224, 224)."""
    return {path.stem: load_photo(path) for path in sorted(SAMPLE_DIRECTORY.glob("*.png"))}


@cache
def load_full_size_sample(name: str) -> UInt8Image:
    """Return the larger, uncropped version of the sample `name`, as uint8 of shape (3, H, W)."""
    return load_photo(ASSETS / "photos" / f"{name}.jpg", size="full")


def get_sample_name(image: UInt8Image | None) -> str:
    """Return the name of the sample, in either size, that has the pixels of `image`; empty if there is none."""
    for name, sample in load_samples().items():
        if are_images_equal(image, sample):
            return name
    return next((name for name in load_samples() if are_images_equal(image, load_full_size_sample(name))), "")
