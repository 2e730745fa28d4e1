import pytest
from support.probe import Probe


@pytest.fixture(scope="session")
def readers(programs):
    """Runs the decoders of images and text, and the readers of data sets."""
    process = Probe(programs / "data_probe")
    yield process
    process.close()
