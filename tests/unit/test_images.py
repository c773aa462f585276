import io
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from foolscope.data import images
from foolscope.data.files import list_image_files
from foolscope.data.images import encode_png, from_pil, load_photo, resize_to_fill, to_pil
from foolscope.data.samples import load_samples
from foolscope.errors import FoolscopeError

PIXELS = load_samples()["macaw"]
IMAGE = to_pil(PIXELS)
GREY = IMAGE.convert("L")


def save_rotated(path, kind="JPEG", side=224):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"JPEG": {"quality": 95}, "PNG": {"compress_level": 1}}.get(kind, {})
    IMAGE.transpose(Image.Transpose.ROTATE_90).resize((side, side)).save(path, kind, exif=exif, **options)


def save_with_swapped_primaries(path):
    """Stores blue in the red channel, with a profile that says so."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    to_pil(PIXELS.flip(0)).save(path, "PNG", icc_profile=profile)


FILE_VARIANTS = {
    "rotated": (save_rotated, IMAGE),
    "profile": (save_with_swapped_primaries, IMAGE),
    "broken profile": (lambda path: IMAGE.save(path, "PNG", icc_profile=b"junk"), IMAGE),
    "cmyk": (lambda path: IMAGE.convert("CMYK").save(path, "JPEG", quality=95), IMAGE),
    "palette": (lambda path: IMAGE.quantize(256).save(path, "PNG"), IMAGE),
    "16-bit": (lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path, "PNG"), GREY),
    "12 bits in 16, as its tag states": (
        lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 16).save(path, "TIFF", tiffinfo={281: 4095}),
        GREY,
    ),
    "8 bits in 32": (lambda path: GREY.convert("I").save(path, "TIFF"), GREY),
    "rotated, over 16 megapixels": (lambda path: save_rotated(path, "PNG", 4100), IMAGE),
    "rotated tiff": (lambda path: save_rotated(path, "TIFF"), IMAGE),
    "heic": (lambda path: pillow_heif.from_pillow(IMAGE).save(path, quality=80), IMAGE),
    "avif": (lambda path: IMAGE.save(path, "AVIF", quality=90, speed=9), IMAGE),
    "gif": (lambda path: IMAGE.save(path, "GIF", save_all=True, append_images=[GREY]), IMAGE),
    "large": (lambda path: IMAGE.resize((4000, 4000)).save(path, "JPEG"), IMAGE),
    "transparent": (
        lambda path: Image.merge("RGBA", [*IMAGE.split(), GREY.point(lambda _: 0)]).save(path, "PNG"),
        GREY.point(lambda _: 255),
    ),
    "one pixel": (lambda path: Image.new("RGB", (1, 1), "red").save(path, "PNG"), Image.new("RGB", (224, 224), "red")),
    "panorama": (lambda path: IMAGE.crop((-9000, 0, 9224, 224)).save(path, "PNG"), IMAGE),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variant_gives_same_pixels(name, tmp_path):
    write, expected = FILE_VARIANTS[name]
    write(tmp_path / "été 猫")
    assert (load_photo(tmp_path / "été 猫").float() - from_pil(expected.convert("RGB"))).abs().mean() < 4


def test_a_downloaded_result_keeps_its_pixels_and_carries_no_metadata(tmp_path):
    save_with_swapped_primaries(tmp_path / "in.png")
    pixels = load_photo(tmp_path / "in.png")
    (tmp_path / "out.png").write_bytes(encode_png(pixels))
    assert torch.equal(load_photo(tmp_path / "out.png"), pixels)
    assert Image.open(tmp_path / "out.png").info == {}


def create_png_header(side):
    png = bytearray(encode_png(PIXELS))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


def create_truncated_jpeg():
    IMAGE.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()[:3000]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"a shopping list", "not a photo"),
        (create_truncated_jpeg(), r"damaged or incomplete\. Save or copy it again\.$"),
        (create_png_header(13_000), "110 megapixels"),
        (create_png_header(60_000), "110 megapixels"),
        (bytes(60_000_001), "60 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name_and_cause(data, cause, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(FoolscopeError, match=rf"bad\.jpg: .*{cause}"):
        load_photo(tmp_path / "bad.jpg")


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("maximum", [1000, 4000, 16000, 65535])
def test_16_bit_scale_does_not_depend_on_image_content(tmp_path, suffix, maximum):
    Image.fromarray(np.array([[800, maximum]], np.uint16)).save(tmp_path / f"grey.{suffix}")
    assert load_photo(tmp_path / f"grey.{suffix}", size="full")[0, 0, 0] == 3


def test_concurrent_decoding_is_bounded(tmp_path, monkeypatch):
    IMAGE.save(tmp_path / "image.png")
    active = []
    active_counts = []

    def decode_slowly(image):
        active.append(None)
        time.sleep(0.02)
        active_counts.append(len(active))
        active.pop()
        return image

    monkeypatch.setattr(images, "_downscale_to_limit", decode_slowly)
    monkeypatch.setattr(images, "_decode_limiter", images._DecodeLimiter(2.5 * 224**2 / 1e6))
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(load_photo, [tmp_path / "image.png"] * 10))
    assert len(active_counts) == 10
    assert max(active_counts) <= 2


def test_listing_skips_hidden_files_and_sidecars(tmp_path):
    for name in ("b/2.JPG", "a/1", "a/.DS_Store", "Thumbs.db", "labels.csv", "__MACOSX/x.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_image_files(tmp_path) == [tmp_path / "a/1", tmp_path / "b/2.JPG"]


def test_listing_is_in_a_file_managers_order_and_counts_linked_folders_once(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "elsewhere").mkdir()
    for name in ("in/Banana.png", "in/apple.png", "in/img10.png", "in/img2.png", "elsewhere/x.png"):
        (tmp_path / name).touch()
    for name, to in {"again": ".", "up": "..", "y": "../elsewhere", "z": "../elsewhere"}.items():
        (tmp_path / "in" / name).symlink_to(to)
    names = [path.relative_to(tmp_path / "in").as_posix() for path in list_image_files(tmp_path / "in")]
    assert names == ["apple.png", "Banana.png", "img2.png", "img10.png", "y/x.png"]


def test_full_size_keeps_the_shape_up_to_16_megapixels_and_is_seen_as_its_file_would_be(tmp_path):
    IMAGE.resize((701, 333)).save(tmp_path / "wide.png")
    full_size = load_photo(tmp_path / "wide.png", size="full")
    assert full_size.shape == (3, 333, 701)
    assert torch.equal(resize_to_fill(full_size, (224, 224)), load_photo(tmp_path / "wide.png"))
    Image.new("RGBA", (8000, 4000), "red").save(tmp_path / "huge.png", compress_level=1)
    assert load_photo(tmp_path / "huge.png", size="full").shape == (3, 2828, 5656)
