import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The oracles are float64, which MPS lacks.
DEVICES = ["cpu"]
if torch.accelerator.is_available() and torch.accelerator.current_accelerator().type != "mps":
    DEVICES.append(torch.accelerator.current_accelerator().type)
if "cuda" not in DEVICES:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, params=DEVICES)
def device(request):
    """Run every test on every device present, by making it the default device."""
    torch.manual_seed(0)
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with torch.device(request.param), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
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
