"""Transparency and colour profiles: an image decodes to what a viewer shows."""

import itertools
import struct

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
from test_images import decoded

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


def test_lab_is_converted(readers, tmp_path):
    Image.new("LAB", (3, 2), (137, 128, 128)).save(tmp_path / "grey.tif")  # 54% lightness is sRGB's level 128.
    np.testing.assert_allclose(decoded(readers, tmp_path / "grey.tif"), 128, atol=1)
