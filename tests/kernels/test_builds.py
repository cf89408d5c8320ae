"""The kernels under sanitizers, and compiled for GPUs."""

import os
import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from sidegrad._kernels import gpu, native
from tests.project import run

pytestmark = pytest.mark.exhaustive
HERE = Path(__file__).parent
needs_a_compiler = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


@needs_a_compiler
def test_the_native_kernel_under_sanitizers(tmp_path):
    flags = ["-std=c++17", "-O1", "-fopenmp", "-Wno-psabi", "-fsanitize=address,undefined"]
    flags += ["-fno-sanitize-recover=all", "-I", Path(native.__file__).parent]
    run("g++", *flags, HERE / "sanitized.cpp", "-o", tmp_path / "sanitized")
    ran = run(tmp_path / "sanitized", env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert list(map(int, ran.split())) == sorted(native.INSTRUCTIONS[n] for n in native.SUPPORTED)


@needs_a_compiler
def test_the_native_kernel_links_to_neither_torch_nor_python():
    libraries = run("readelf", "--dynamic", find_spec("sidegrad._kernels._native").origin)
    needed = [line for line in libraries.splitlines() if "(NEEDED)" in line]
    assert needed
    assert not [line for line in needed if any(n in line for n in ("torch", "c10", "python"))]


@pytest.mark.skipif(not gpu.INSTALLED, reason="needs triton")
@pytest.mark.parametrize(("target", "kilobytes"), [("cuda 90 32", 99), ("hip gfx942 64", 64)])
def test_the_triton_kernels_compile(target, kilobytes):
    paths = os.pathsep.join([str(HERE.parents[1]), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    shared = run(sys.executable, HERE / "building.py", *target.split(), env=env).split()
    assert len(shared) == 15
    assert max(map(int, shared)) <= kilobytes * 1024  # the least that such GPUs allow a block
