import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import standin

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help=f'where tests run: "cuda", or the stand-in "{standin.NAME}"'
    )


def pytest_configure(config):
    name = config.getoption("--device")
    if name == standin.NAME:
        standin.load()
    if not name.startswith("cuda"):
        os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def device(request):
    """The device under test. It is every test's default device."""
    torch.manual_seed(0)
    name = request.config.getoption("--device")
    if name == "cpu":
        yield torch.device("cpu")
        return
    with torch.device(name), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.empty(0).device


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["injected", "returned"])
def way(request):
    """Both ways to train."""
    return request.param


@pytest.fixture(params=["layer", "upstream"])
def reach(request):
    return request.param
