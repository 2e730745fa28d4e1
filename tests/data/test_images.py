"""Decoding and resizing, against Pillow."""

import io
import random
import struct
import zlib

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401 (Importing it teaches Pillow the format.)
import pytest
from PIL import Image, ImageOps
from support.images import DISPLAY_P3, blended, image_bytes, in_srgb, random_image, with_alpha
from support.probe import InputError

pillow_heif.register_heif_opener()

SEVERAL_FRAMES = ("PNG", "GIF", "TIFF", "MPO")


def decoded(readers, path, **resizing):
    reply = readers("image", path=path, **resizing)
    return np.array(reply["pixels"]).reshape(reply["shape"])


def assert_decodes_like_pillow(readers, path):
    upright = blended(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(decoded(readers, path), upright)
    assert readers("image", path=path)["header"] == list(upright.size)


def fit_square(image, side, resampling):
    """What torchvision's Resize and CenterCrop ask of Pillow."""
    width, height = (int(side * length / min(image.size)) for length in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), resampling).crop((left, top, left + side, top + side))


def raw_png(width, height, depth, colour_type, scanlines, interlaced=False):
    """For the kinds that Pillow reads and does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in scanlines)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "1", "P")),
        ("PNG", "P", {"transparency": bytes(range(100))}),
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
        *(("BMP", mode, {}) for mode in ("RGB", "RGBA", "L", "1", "P")),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("WEBP", "RGB", {"save_all": True, "append_images": [random_image(37, 21, seed=5)]}),
        *((kind, "RGB", {"save_all": True, "append_images": [random_image(37, 21, 5)]}) for kind in SEVERAL_FRAMES),
        *(("GIF", mode, {}) for mode in ("P", "L", "1")),
        *(("TIFF", mode, {}) for mode in ("RGB", "L", "1", "P", "CMYK")),
        *(("TIFF", "RGB", {"compression": name}) for name in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")),
        ("TIFF", "RGB", {"big_tiff": True}),
        *(("JPEG2000", mode, {}) for mode in ("RGB", "L")),
        ("JPEG2000", "RGB", {"no_jp2": True}),
        *(("PPM", mode, {}) for mode in ("RGB", "L", "1")),
        *(("JXL", mode, {"lossless": True}) for mode in ("RGB", "L")),
    ],
)
def test_formats_are_told_by_content(readers, tmp_path, kind, mode, settings):
    image = random_image(37, 21)
    if mode in ("RGBA", "CMYK"):
        image = Image.merge(mode, [*image.split(), random_image(37, 21, seed=1).getchannel(0)])
    image.convert(mode).save(tmp_path / "image.gif", kind, **settings)
    assert_decodes_like_pillow(readers, tmp_path / "image.gif")


@pytest.mark.parametrize(
    ("kind", "modes", "settings"),
    [
        *(("TGA", "RGB RGBA L LA P", {"rle": rle, "orientation": up}) for rle, up in [(False, -1), (True, 1)]),
        ("PCX", "RGB L P 1", {}),
        ("QOI", "RGB RGBA", {}),
        *(("SGI", "RGB RGBA L", {"bpc": depth}) for depth in (1, 2)),
        ("DDS", "RGB RGBA L LA", {}),
        ("DIB", "RGB L P 1", {}),
        ("ICO", "RGB RGBA", {}),
        ("ICO", "RGB RGBA L P", {"bitmap_format": "bmp"}),
    ],
)
def test_formats_that_libvips_lacks(readers, tmp_path, kind, modes, settings):
    image = with_alpha(37, 35)
    image.paste((200, 9, 255, 90), (3, 2, 37, 9))
    # QOI has a code for each size of step between neighbours.
    image.paste(
        Image.fromarray(
            np.cumsum(np.asarray(image) % [3, 3, 3, 1], 1).astype(np.uint8) + np.uint8([0, 0, 0, 255])
        ).crop((0, 0, 37, 8)),
        (0, 12),
    )
    for mode in modes.split():
        (image.convert("RGB") if mode == "P" else image).convert(mode).save(tmp_path / "image", kind, **settings)
        assert_decodes_like_pillow(readers, tmp_path / "image")


def test_an_sgi_file_in_runs_and_an_icon_with_holes(readers, tmp_path):
    header = struct.pack(">HBBHHHH", 474, 1, 1, 2, 5, 2, 1).ljust(512, b"\0") + struct.pack(">4I", 528, 531, 3, 6)
    (tmp_path / "runs.sgi").write_bytes(header + bytes([5, 70, 0, 0x82, 1, 2, 3, 9, 0]))
    assert decoded(readers, tmp_path / "runs.sgi")[..., 0].tolist() == [[1, 2, 9, 9, 9], [70] * 5]
    bitmap = struct.pack("<IiiHH24x", 40, 4, 4, 1, 24) + bytes(range(24)) + b"\xa0\0\0\0\x10\0\0\0"
    (tmp_path / "holes.ico").write_bytes(struct.pack("<3H4B2H2I", 0, 1, 1, 4, 2, 0, 0, 1, 24, len(bitmap), 22) + bitmap)
    assert decoded(readers, tmp_path / "holes.ico")[..., 2].tolist() == [[12, 15, 18, 255], [255, 3, 255, 9]]


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(("kind", "orientation"), [("HEIF", 1), ("HEIF", 6), ("AVIF", 2), ("AVIF", 8), ("JXL", 1)])
def test_a_phones_photo_is_upright_and_in_srgb(readers, tmp_path, kind, mode, orientation):
    ramp = Image.linear_gradient("L").resize((96, 64))
    across = Image.linear_gradient("L").rotate(90).resize(ramp.size)
    photo = Image.merge(mode, [ramp, across, ImageOps.invert(ramp), across][: len(mode)])
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo.save(tmp_path / "photo.jpg", kind, quality=95, exif=exif.tobytes(), icc_profile=DISPLAY_P3)
    stored = Image.open(tmp_path / "photo.jpg")
    stored = ImageOps.exif_transpose(stored)
    expected = in_srgb(stored.convert("RGB"))
    expected.putalpha(stored.convert("RGBA").getchannel("A"))
    # Decoders fill in the halved chroma differently. Without the profile the mean error would be above 5.
    assert np.abs(decoded(readers, tmp_path / "photo.jpg") - blended(expected)).mean() < 2


@pytest.mark.parametrize("kind", ["TIFF", "JPEG2000", "PPM"])
def test_sixteen_bits_of_grey_are_scaled(readers, tmp_path, kind):
    levels = np.random.default_rng(0).integers(0, 65536, (5, 7)).astype(np.uint16)
    Image.fromarray(levels).save(tmp_path / "deep", kind)
    np.testing.assert_array_equal(decoded(readers, tmp_path / "deep"), np.dstack([levels >> 8] * 3))


def test_a_pgm_states_its_white(readers, tmp_path):
    (tmp_path / "ten.pgm").write_bytes(b"P5\n3 1\n1023\n" + struct.pack(">3H", 0, 512, 1023))
    assert decoded(readers, tmp_path / "ten.pgm")[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bits_are_scaled(readers, tmp_path, colour_type, channels):
    levels = np.random.default_rng(0).integers(0, 65536, (5, 7, channels)).astype(">u2")
    (tmp_path / "deep.png").write_bytes(raw_png(7, 5, 16, colour_type, [row.tobytes() for row in levels]))
    colours = levels[..., :3] if channels >= 3 else levels[..., :1].repeat(3, axis=2)
    opacity = levels[..., -1] if channels % 2 == 0 else np.full((5, 7), 65535)
    expected = blended(Image.fromarray((np.dstack([colours, opacity]) >> 8).astype(np.uint8)))
    np.testing.assert_array_equal(decoded(readers, tmp_path / "deep.png"), expected)


def test_an_interlaced_png(readers, tmp_path):
    pixels = np.asarray(random_image(13, 11))
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    scanlines = [row.tobytes() for top, down, left, across in passes for row in pixels[top::down, left::across]]
    (tmp_path / "laced.png").write_bytes(raw_png(13, 11, 8, 2, scanlines, interlaced=True))
    assert_decodes_like_pillow(readers, tmp_path / "laced.png")


@pytest.mark.parametrize("endian", ["<", ">"])
@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tif"])
def test_exif_turns_the_image_upright(readers, tmp_path, extension, endian):
    for orientation in range(1, 9) if extension == "tif" else range(10):
        exif = Image.Exif()
        exif.endian = endian
        exif.update({0x010F: "a camera", 0x0112: orientation})
        random_image(12, 7).save(tmp_path / f"turned.{extension}", exif=exif)
        assert_decodes_like_pillow(readers, tmp_path / f"turned.{extension}")


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_resizing_gives_pillows_very_pixels(readers, tmp_path, name):
    chance = random.Random(0)
    cases = [(16, 16, 16), (17, 16, 16), (16, 19, 16), (1, 1, 8), (3, 40, 16), (640, 480, 32)]
    cases += [(chance.randint(2, 150), chance.randint(2, 150), chance.choice([8, 16, 48])) for _ in range(40)]
    for width, height, side in cases:
        image = random_image(width, height)
        image.save(tmp_path / "image.png", compress_level=0)
        np.testing.assert_array_equal(
            decoded(readers, tmp_path / "image.png", size=[side, side], filter=name),
            fit_square(image, side, Image.Resampling[name.upper()]),
            f"{width} x {height} to {side}",
        )


@pytest.mark.parametrize(
    "kind",
    [
        "PNG",
        "JPEG",
        "WEBP",
        "BMP",
        "GIF",
        "TIFF",
        "JPEG2000",
        "PPM",
        "AVIF",
        "HEIF",
        "JXL",
        "TGA",
        "PCX",
        "QOI",
        "SGI",
        "DDS",
        "DIB",
        "ICO",
    ],
)
def test_a_file_that_is_cut_short_is_named(readers, tmp_path, kind):
    whole = io.BytesIO()
    random_image(40, 40).save(whole, kind)
    for length in range(0, len(whole.getvalue()) - 40, 97):
        (tmp_path / "cut").write_bytes(whole.getvalue()[:length])
        with pytest.raises(InputError, match=r"cannot decode the image .*cut"):
            decoded(readers, tmp_path / "cut")


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_any_window_of_any_scaling_has_pillows_very_pixels(readers, tmp_path, name):
    chance = random.Random(1)
    for case in range(60):
        image = random_image(chance.randint(1, 90), chance.randint(1, 90))
        image.save(tmp_path / "image.png", compress_level=0)
        scaled = [length if chance.random() < 0.15 else chance.randint(1, 60) for length in image.size]
        size = [chance.randint(1, length) for length in scaled]
        left, top = (chance.randint(0, whole - part) for whole, part in zip(scaled, size, strict=True))
        expected = image.resize(scaled, Image.Resampling[name.upper()])
        expected = ImageOps.mirror(expected) if case % 2 else expected
        window = {"scaled": scaled, "size": size, "left": left, "top": top, "flipped": case % 2 == 1}
        np.testing.assert_array_equal(
            decoded(readers, tmp_path / "image.png", filter=name, **window),
            expected.crop((left, top, left + size[0], top + size[1])),
            f"{image.size} to {window}",
        )


def test_a_rectangle_is_covered_and_cut_from_the_middle(readers, tmp_path):
    image = random_image(60, 50)
    image.save(tmp_path / "image.png")
    for size, scaled, box in [((24, 8), (24, 20), (0, 6, 24, 14)), ((8, 25), (30, 25), (11, 0, 19, 25))]:
        expected = image.resize(scaled, Image.Resampling.BILINEAR).crop(box)
        np.testing.assert_array_equal(decoded(readers, tmp_path / "image.png", size=size, filter="bilinear"), expected)


@pytest.mark.parametrize(
    ("bits", "masks"), [(4, ()), (16, ()), (16, (0xF800, 0x7E0, 0x1F)), (32, (0xFF0000, 0xFF00, 0xFF))]
)
@pytest.mark.parametrize("height", [5, -5])
def test_bitmaps_that_pillow_reads_and_does_not_write(readers, tmp_path, bits, masks, height):
    chance = random.Random(0)
    table = chance.randbytes(64) if bits == 4 else struct.pack(f"<{len(masks)}I", *masks)
    header = struct.pack("<IiiHHI20x", 40, 7, height, 1, bits, 3 if masks else 0) + table
    pixels = chance.randbytes((7 * bits + 31) // 32 * 4 * 5)
    (tmp_path / "raw.bmp").write_bytes(b"BM" + struct.pack("<8xI", 14 + len(header)) + header + pixels)
    assert_decodes_like_pillow(readers, tmp_path / "raw.bmp")


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "L"), ("WEBP", "RGBA"), ("JPEG", "RGB")]
)
def test_masks_and_alpha(readers, tmp_path, kind, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    with_alpha(9, 7).convert(mode).save(tmp_path / "mask", kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "mask")).convert("RGBA")
    alpha = np.asarray(upright.getchannel("A"))
    weights = np.rint(np.asarray(upright.convert("L")) * (alpha / 255))
    np.testing.assert_array_equal(decoded(readers, tmp_path / "mask", content="alpha"), np.dstack([alpha] * 3))
    np.testing.assert_array_equal(decoded(readers, tmp_path / "mask", content="mask"), np.dstack([weights] * 3))


def test_a_written_jpeg_is_what_pillow_would_write(readers, tmp_path):
    image = random_image(40, 24)
    image.save(tmp_path / "source.png")
    image.save(tmp_path / "pillow.jpg")
    readers("image", path=tmp_path / "source.png", jpeg=tmp_path / "own.jpg")
    np.testing.assert_array_equal(Image.open(tmp_path / "own.jpg"), Image.open(tmp_path / "pillow.jpg"))


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def with_scans(count):
    jpeg = saved(random_image(8, 8), "JPEG", progressive=True)
    return jpeg[:-2] + jpeg[jpeg.rfind(b"\xff\xda") : -2] * count + jpeg[-2:]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "the file is empty"),
        (saved(random_image(6, 6), "TIFF", tiffinfo={254: 1}), "it is camera raw"),
        (saved(Image.new("F", (6, 6)), "TIFF"), "not 8 or 16 bits"),
        (
            saved(random_image(8, 8), "DDS", pixel_format="DXT1"),
            "DDS of a .*compressed kind, which must be saved as PNG",
        ),
        (with_scans(200), "limit of 100 scans"),
        (b"\n<!DOCTYPE html><title>404</title>", "it is a web page"),
        (b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>', "an SVG drawing"),
        (image_bytes(0, "PDF"), "in no format that dt reads"),
        (b"BMW on a mountain road, at dusk", "in no format that dt reads"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (raw_png(20_000, 20_000, 8, 2, []), "20000 x 20000 pixels it is too large"),
        (raw_png(1, 70_000, 8, 2, []), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_the_cause(readers, tmp_path, contents, cause):
    (tmp_path / "image.png").write_bytes(contents)
    with pytest.raises(InputError, match=f"image.png: .*{cause}"):
        decoded(readers, tmp_path / "image.png")
