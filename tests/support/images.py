"""Small images of noise, and colour profiles for them."""

import io
import struct

import numpy as np
from PIL import Image, ImageCms


def random_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_bytes(seed, kind="PNG", size=(6, 6)):
    file = io.BytesIO()
    random_image(*size, seed).save(file, kind)
    return file.getvalue()


def with_alpha(width, height):
    return Image.merge("RGBA", [*random_image(width, height).split(), random_image(width, height, 1).getchannel(0)])


def blended(image, background="white"):
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA")).convert("RGB")


def fixed_point(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(65536 * number) for number in numbers))


def icc_profile(kind, space, connection, **tags):
    """An ICC profile of version 2. Each tag is its type and its data."""
    start, table, data = 132 + 12 * len(tags), b"", b""
    for name, (form, contents) in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(data), 8 + len(contents))
        data += form + bytes(4) + contents
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(data), 0x2100000, kind, space, connection, b"acsp")
    return (header + fixed_point(0.9642, 1, 0.8249)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def rgb_profile(red, green, blue):
    """A profile with sRGB's curve, and these primaries in XYZ."""
    curve = b"para", struct.pack(">H2x", 3) + fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    primaries = {
        f"{name}XYZ": (b"XYZ ", fixed_point(*xyz)) for name, xyz in zip("rgb", (red, green, blue), strict=True)
    }
    return icc_profile(b"mntr", b"RGB ", b"XYZ ", rTRC=curve, gTRC=curve, bTRC=curve, **primaries)


DISPLAY_P3 = rgb_profile((0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))


def in_srgb(image):
    profile = io.BytesIO(image.info["icc_profile"])
    converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    converted.info.clear()
    return converted
