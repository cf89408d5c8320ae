"""The first tutorial runs outside the checkout, on a package installed as users install it."""

import os
import runpy
import shutil
import sys
import sysconfig

import pytest

from tests.project import ROOT, run, snippets


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["a wheel", "git, with no compiler"])
def test_the_first_tutorial(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "*.so")
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-index", "--no-build-isolation"),
    )
    env = dict(os.environ)
    if source == "a wheel":  # by way of a source archive
        script = "from setuptools.build_meta import build_sdist; build_sdist('.')"
        run(sys.executable, "-c", script, cwd=project)
        archive = next(project.glob("*.tar.gz"))
        run(*pip, "wheel", *offline, "--no-cache-dir", "--wheel-dir", tmp_path, archive)
        (requirement,) = tmp_path.glob("*.whl")
    elif shutil.which("git") is None:
        pytest.skip("needs git")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run("git", *author, *command, cwd=project)
        env |= dict.fromkeys(["CC", "CXX"], "no-such-compiler")
        requirement = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement, env=env)

    script = "".join(snippets(ROOT / "docs/tutorials/contrastive.md", "python"))
    script += "print(sg.functional.contrast_kernel(x), sg.__file__)"
    env = os.environ | {"PYTHONPATH": str(site), "MPLBACKEND": "agg"}
    output = run(sys.executable, "-c", script, cwd=tmp_path, env=env)
    assert float(output.split()[2].rstrip("%")) > 85
    assert (tmp_path / "contrastive.png").is_file()
    kernel, file = output.splitlines()[-1].split(maxsplit=1)
    assert file == str(site / "sidegrad/__init__.py")
    assert (kernel == "tiled") == (source != "a wheel" or shutil.which("c++") is None)
    assert (site / "sidegrad/py.typed").is_file()


@pytest.mark.parametrize("free_threaded", [0, 1])
def test_a_free_threaded_python_is_not_asked_for_the_limited_api(free_threaded, monkeypatch):
    import setuptools

    asked = {}
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", free_threaded)
    monkeypatch.setattr(setuptools, "setup", asked.update)
    runpy.run_path(str(ROOT / "setup.py"))
    assert asked["ext_modules"][0].py_limited_api == bool(asked["options"]) == (not free_threaded)
