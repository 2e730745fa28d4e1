"""The weights that are written without diffusers are those of diffusers' and transformers' models."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "bench/fitting"))

import flux_weights
import pipelines


@pytest.mark.parametrize("model", ["transformer", "vae", "text_encoder", "text_encoder_2"])
def test_the_shapes_are_the_libraries(model):
    def plain(shapes):  # The published files have this prefix, and transformers has dropped it.
        return {name.removeprefix("text_model."): shape for name, shape in shapes.items()}

    config = pipelines.flux()[model]
    assert plain(flux_weights.shapes_of(config)) == plain(pipelines.reference_shapes(config))
