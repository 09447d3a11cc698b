import gc
import os
import tempfile
from pathlib import Path

import pytest

# Nothing in the suite may leave loopback. The clients read these when they are imported.
os.environ.update(
    HF_HUB_DISABLE_XET="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1"
)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Models that are converted to int8 stay out of the user's own cache.
ASSETS = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = ASSETS.name

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data and probabilities, which may not be redistributed with the code."""
    folder = Path(os.environ.get("POLARKIT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real data: set POLARKIT_TEST_DATA")
    return folder


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Each training ends with a collection, which would otherwise walk all of torch's and transformers' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def onednn(monkeypatch):
    """Its path is taken only where it is faster, but can be tested on any x86."""
    from polarkit.models.fast import cpu

    monkeypatch.setattr(cpu, "ONEDNN_PROCESSORS", ("AVX2", "AVX512"))
    cpu.onednn_works.cache_clear()
    yield
    cpu.onednn_works.cache_clear()
