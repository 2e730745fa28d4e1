"""Transparency and colour profiles: an image decodes to what a viewer shows."""

import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from support.images import (
    DISPLAY_P3,
    blended,
    fixed_point,
    icc_profile,
    in_srgb,
    random_image,
    rgb_profile,
    with_alpha,
)
from test_images import decoded, raw_png

LINEAR_GREY = icc_profile(b"mntr", b"GRAY", b"XYZ ", kTRC=(b"curv", struct.pack(">I256H", 256, *range(0, 65536, 257))))


def ink_profile():
    """A press on which every ink prints grey, each of another strength."""
    corners = itertools.product((0, 1), repeat=4)
    grid = bytes(n for c, m, y, k in corners for n in (255 - 30 * c - 60 * m - 15 * y - 150 * k, 128, 128))
    ramp = bytes(range(256))
    table = struct.pack("3Bx", 4, 3, 2) + fixed_point(*np.eye(3).flat) + 4 * ramp + grid + 3 * ramp
    return icc_profile(b"prtr", b"CMYK", b"Lab ", A2B0=(b"mft1", table))


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [
        *((kind, "RGBA", {}) for kind in ("PNG", "TIFF", "JPEG2000", "WEBP", "GIF")),
        *((kind, "LA", {}) for kind in ("PNG", "TIFF", "JPEG2000")),
        *((kind, "RGBA", {"lossless": True}) for kind in ("WEBP", "JXL")),
        ("PNG", "P", {"transparency": bytes(range(256))}),
        ("PNG", "L", {"transparency": 0}),
        ("PNG", "RGB", {"transparency": (0, 0, 0)}),
        ("GIF", "L", {"transparency": 0}),
    ],
)
def test_transparent_pixels_show_the_background(readers, tmp_path, kind, mode, settings):
    image = with_alpha(37, 21)
    image.paste((0, 0, 0, 0), (0, 0, 5, 21))
    image.convert(mode).save(tmp_path / "image", kind, **settings)
    stored = Image.open(tmp_path / "image")
    assert stored.convert("RGBA").getextrema()[3][0] == 0
    np.testing.assert_array_equal(decoded(readers, tmp_path / "image"), blended(stored))
    teal = (0, 128, 100)
    np.testing.assert_array_equal(decoded(readers, tmp_path / "image", background=teal), blended(stored, teal))


@pytest.mark.parametrize(
    ("kind", "mode", "profile"),
    [
        *((kind, "RGB", DISPLAY_P3) for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        *((kind, "L", LINEAR_GREY) for kind in ("JPEG", "PNG")),
        *((kind, "CMYK", ink_profile()) for kind in ("JPEG", "TIFF")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_is_converted_to_srgb(readers, tmp_path, kind, mode, profile):
    random_image(37, 21).convert(mode).save(tmp_path / "image", kind, icc_profile=profile)
    stored = Image.open(tmp_path / "image")
    assert np.abs(np.asarray(in_srgb(stored), int) - stored.convert("RGB")).mean() > 3
    np.testing.assert_array_equal(decoded(readers, tmp_path / "image"), in_srgb(stored))


def test_colours_are_converted_before_they_are_blended(readers, tmp_path):
    with_alpha(9, 7).save(tmp_path / "image.png", icc_profile=DISPLAY_P3)
    stored = Image.open(tmp_path / "image.png")
    expected = in_srgb(stored.convert("RGB"))
    expected.putalpha(stored.getchannel("A"))
    np.testing.assert_array_equal(decoded(readers, tmp_path / "image.png"), blended(expected))


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        rgb_profile((0.4358, 0.2224, 0.0139), (0.3853, 0.717, 0.0971), (0.143, 0.0606, 0.7138)),
        DISPLAY_P3[:150],
        LINEAR_GREY,
    ],
    ids=["sRGB", "sRGB with other rounding", "damaged", "for other samples"],
)
def test_other_profiles_leave_every_level_alone(readers, tmp_path, profile):
    image = random_image(64, 64)
    image.save(tmp_path / "image.webp", lossless=True, icc_profile=profile)
    np.testing.assert_array_equal(decoded(readers, tmp_path / "image.webp"), image)


# Each takes linear light in its space to linear sRGB.
FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
FROM_2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
FROM_ADOBE = [[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]]
SAME = np.eye(3)
SRGB_POINTS = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
ADOBE_POINTS = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)


def gama(gamma):
    return struct.pack(">I", round(100_000 / gamma))


def shown(levels, matrix, gamma=None, white=255):
    """The levels in sRGB. Without a gamma, they have its curve."""
    x = np.asarray(levels) / white
    light = x**gamma if gamma else np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    light = (light @ np.transpose(matrix)).clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def with_chunks(png, **chunks):
    named = (name.encode() + data for name, data in chunks.items())
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in named)
    return png[:33] + b"".join(framed) + png[33:]


@pytest.mark.parametrize(
    ("mode", "chunks", "profile", "space"),
    [
        ("RGB", {"cICP": bytes([12, 13, 0, 1])}, None, (FROM_P3,)),
        ("RGB", {"cICP": bytes([9, 1, 0, 1])}, DISPLAY_P3, (FROM_2020,)),
        ("RGB", {"gAMA": gama(1.8)}, None, (SAME, 1.8)),
        ("L", {"gAMA": gama(1.8)}, None, (SAME, 1.8)),
        ("RGB", {"gAMA": gama(2.2), "cHRM": ADOBE_POINTS}, None, (FROM_ADOBE, 2.2)),
        ("RGB", {"gAMA": gama(1)}, DISPLAY_P3, (FROM_P3,)),
        ("RGB", {"gAMA": gama(2.2), "cHRM": SRGB_POINTS}, None, None),
        ("RGB", {"gAMA": gama(1), "sRGB": b"\0"}, None, None),
        ("RGB", {"gAMA": bytes(4), "cHRM": bytes(32)}, None, None),
        ("RGB", {"cICP": bytes([1, 13, 0, 1])}, DISPLAY_P3, None),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_the_colours_that_a_png_states_by_numbers(readers, tmp_path, mode, chunks, profile, space):
    image, file = random_image(37, 21).convert(mode), tmp_path / "image.png"
    image.save(file, icc_profile=profile)
    file.write_bytes(with_chunks(file.read_bytes(), **chunks))
    expected = shown(image.convert("RGB"), *space) if space else image
    np.testing.assert_allclose(decoded(readers, file), expected, atol=2 if space else 0)


def test_the_shadows_of_sixteen_linear_bits_are_kept(readers, tmp_path):
    levels = np.random.default_rng(0).integers(0, 4000, (5, 7, 3)).astype(">u2")
    (tmp_path / "deep.png").write_bytes(with_chunks(raw_png(7, 5, 16, 2, [r.tobytes() for r in levels]), gAMA=gama(1)))
    np.testing.assert_allclose(decoded(readers, tmp_path / "deep.png"), shown(levels, SAME, 1, 65535), atol=1)


@pytest.mark.parametrize(("transfer", "grey_card", "paper"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_keeps_its_greys_and_rolls_its_highlights_off(readers, tmp_path, transfer, grey_card, paper):
    """The levels are those of ITU-R BT.2408 for 26 and 203 cd/m^2."""
    levels = (65535 * np.repeat([0, grey_card, paper, 1], 3)).astype(">u2")
    png = with_chunks(raw_png(4, 1, 16, 2, [levels.tobytes()]), cICP=bytes([9, transfer, 0, 1]))
    (tmp_path / "hdr.png").write_bytes(png)
    expected = shown(np.repeat([[0], [26 / 203], [0.875], [1]], 3, 1), SAME, 1, 1)
    np.testing.assert_allclose(decoded(readers, tmp_path / "hdr.png")[0], expected, atol=2)


@pytest.mark.parametrize(("kind", "settings"), [("AVIF", {}), ("HEIF", {}), ("HEIF", {"tile_size": 64})])
def test_a_phones_display_p3_is_converted_without_a_profile(readers, tmp_path, kind, settings):
    photo, file = Image.new("RGB", (128, 128), (200, 90, 40)), tmp_path / "photo"
    photo.save(file, kind, quality=95, color_primaries=1, transfer_characteristics=13, **settings)
    plain = decoded(readers, file)
    np.testing.assert_allclose(plain, photo, atol=3)
    assert b"colrnclx\0\1" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"colrnclx\0\1", b"colrnclx\0\x0c"))
    np.testing.assert_allclose(decoded(readers, file), shown(plain, FROM_P3), atol=1)


def test_a_cameras_adobe_rgb_is_known_by_its_exif(readers, tmp_path):
    for mark, space in [("R03", (FROM_ADOBE, 2.2)), ("R98", (SAME,))]:
        exif = Image.Exif()
        exif[0x8769] = {0xA005: {1: mark}}
        random_image(16, 16).save(tmp_path / "photo.jpg", exif=exif)
        expected = shown(Image.open(tmp_path / "photo.jpg"), *space)
        np.testing.assert_allclose(decoded(readers, tmp_path / "photo.jpg"), expected, atol=2)


def test_lab_is_converted(readers, tmp_path):
    Image.new("LAB", (3, 2), (137, 128, 128)).save(tmp_path / "grey.tif")  # 54% lightness is sRGB's level 128.
    np.testing.assert_allclose(decoded(readers, tmp_path / "grey.tif"), 128, atol=1)
