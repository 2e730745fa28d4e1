"""Small pictures, and lists of them."""

import io
import json

import numpy as np
from PIL import Image


def random_picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def picture_bytes(seed, kind="PNG", size=(6, 6)):
    file = io.BytesIO()
    random_picture(*size, seed).save(file, kind)
    return file.getvalue()


def write_files(folder, files):
    """A file's contents are bytes, text, or rows to write as JSON Lines."""
    for name, contents in files.items():
        text = "".join(json.dumps(row) + "\n" for row in contents) if isinstance(contents, list) else contents
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder
