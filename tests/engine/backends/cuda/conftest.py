import pytest
import torch

from stoker.engine.loading.rank_setup import RankSetup
from stoker.ipc.settings import EngineSettings, Placement
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """The fake GPU's stream. The back end is imported only under it."""
    pytest.importorskip("triton", reason="the cuda back end's tests need triton")
    pytest.importorskip("tvm_ffi", reason="the cuda back end's tests need flashinfer-python")
    if torch.cuda.is_available():
        pytest.skip("a real GPU is present, and test_on_gpu.py uses it")
    from tests.support.fake_gpu import fake_gpu

    cache = tmp_path_factory.getbasetemp() / "flashinfer"
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, cache) as stream:
        yield stream


@pytest.fixture(scope="module")
def rank_setup(tmp_path_factory):
    def make(architecture="llama", config=None, placement=None, **settings):
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), architecture, **config or {})
        defaults = {"num_tokens": 1024, "max_running_requests": 6, "max_prefill_length": 48}
        engine = EngineSettings(model_path=str(folder), cache_ram=8, **defaults | settings)
        return RankSetup.read(engine, placement or Placement(), "cpu", lambda *_: None)

    return make


@pytest.fixture(scope="module")
def load(gpu):
    """The back end in float16. Only with `rehearse` does it measure memory and check its graphs."""
    from stoker.engine.backends.cuda import backend
    from tests.support.fake_gpu import at_tiny_sizes

    def load(rank_setup, rehearse=False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "_release_memory", lambda: None)
            if not rehearse:
                patch.setattr(backend, "_free_at_peak", lambda *_: 2**30)
                patch.setattr("stoker.engine.backends.cuda.graphs.Graphs.error", lambda _: 0)
            return backend.load(rank_setup, torch.float16)

    with pytest.MonkeyPatch.context() as patch:
        at_tiny_sizes(patch)
        yield load
