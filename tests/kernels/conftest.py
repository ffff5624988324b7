import pytest

from axo_kernels import chunked


@pytest.fixture
def small_chunks(monkeypatch):
    """Seven float32 rows of the default case a chunk, so that every loop runs several times and ends short."""
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 7 * 701 * 4)
