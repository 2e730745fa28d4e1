"""Small images of noise."""

import io

import numpy as np
from PIL import Image


def random_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_bytes(seed, kind="PNG", size=(6, 6)):
    file = io.BytesIO()
    random_image(*size, seed).save(file, kind)
    return file.getvalue()
