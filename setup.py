"""Build the native kernel if a compiler is at hand. All else is in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

# One wheel serves every Python, except that a free-threaded one has no limited API.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernel(build_ext):
    def build_extension(self, ext):
        """Use OpenMP, and so torch's own threads, if the compiler has it."""
        plain = ext.extra_compile_args
        try:
            ext.extra_compile_args, ext.extra_link_args = [*plain, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except (CCompilerError, ExecError):
            ext.extra_compile_args, ext.extra_link_args = plain, []
            super().build_extension(ext)

    def get_export_symbols(self, ext):
        """ctypes loads the library, so it has no entry point for Python."""
        return []


kernel = Extension(
    "sidegrad._kernels._native",
    ["src/sidegrad/_kernels/native.cpp"],
    depends=["src/sidegrad/_kernels/tiles.h", "src/sidegrad/_kernels/work.h"],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-Wno-psabi"],
    optional=True,
    py_limited_api=LIMITED,
)

setup(
    ext_modules=[kernel],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED else {},
)
