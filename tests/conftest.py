import gc
import os
import runpy
import sys

import pytest
import torch

from tests import standin
from tests.project import ROOT


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help=f'where tests run: "cuda", or the stand-in "{standin.NAME}"'
    )
    parser.addoption(
        "--failures-at-once", action="store_true", help="name each failure as soon as it is known"
    )


class AtOnce:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}", file=sys.__stdout__, flush=True)


def pytest_configure(config):
    if config.getoption("--failures-at-once") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(AtOnce())
    gc.set_threshold(50_000)  # imports and torch.compile otherwise spend much time collecting
    if config.pluginmanager.has_plugin("hypothesispytest"):  # the device tests run without it
        from hypothesis import HealthCheck, settings

        quiet = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
        options = {"deadline": None, "database": None, "suppress_health_check": quiet}
        settings.register_profile("seeded", derandomize=True, max_examples=60, **options)
        settings.load_profile("seeded")
    name = config.getoption("--device")
    if name == standin.NAME:
        standin.load()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic products
    if not name.startswith("cuda"):
        os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test of another library is run where that is installed, so a skip would hide a fault."""
    report = yield
    if (
        report.skipped
        and item.get_closest_marker("peers")
        and item.config.option.markexpr == "peers"
    ):
        report.outcome, report.longrepr = "failed", f"It must not be skipped. {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tracing takes seconds, so `make test` and the stand-in run each test's first compiled case.

    Its other compiled cases are exhaustive tests, and also run on a real GPU.
    """
    seen, on_stand_in = set(), config.getoption("--device") == standin.NAME
    for item in filter(_is_compiled_case, items):
        if (test := item.nodeid.partition("[")[0]) in seen:
            item.add_marker("exhaustive")
            if on_stand_in:
                item.add_marker(pytest.mark.skip("the stand-in runs one compiled case of a test"))
        seen.add(test)


def _is_compiled_case(item):
    case = getattr(item, "callspec", None)
    if case is None or item.get_closest_marker("peers"):
        return False
    is_named = "compiled" in case.id or case.params.get("compiled") is True
    return is_named or item.get_closest_marker("compiles") is not None


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch and transformers have imported


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def device(request):
    """The device under test. It is every test's default device."""
    torch.manual_seed(0)
    name = request.config.getoption("--device")
    if name == "cpu":
        yield torch.device("cpu")
        return
    # With its index, since torch 2.11's nested checkpoints make a tensor on the default device.
    place = torch.empty(0, device=name).device
    with place, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield place


@pytest.fixture(autouse=True)
def _own_graphs():
    """All wrappers share one `forward`, so earlier tests would use up its recompile limit."""
    yield
    if torch._dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()


@pytest.fixture
def accelerator(device):
    if device.type == "cpu":
        pytest.skip("needs --device")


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


@pytest.fixture
def example(monkeypatch, capsys, tmp_path, device):
    """Runs a script of `examples` in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [script, "--device", str(device), *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def recipe(monkeypatch, capsys, tmp_path, device):
    """Runs `python -m recipes` in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        words = [*name.split(), "--device", str(device), *map(str, flags)]
        monkeypatch.setattr(sys, "argv", ["recipes", *words])
        runpy.run_module("recipes", run_name="__main__")
        return capsys.readouterr().out

    yield run
    torch.set_flush_denormal(False)
