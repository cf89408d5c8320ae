"""The quickstart runs outside the checkout, on a package installed as users install it."""

import os
import shutil
import sys

import pytest

from tests.project import ROOT, run, snippets


@pytest.mark.parametrize("source", ["a wheel", "git, with no compiler"])
def test_quickstart(source, tmp_path):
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

    script = (
        snippets(ROOT / "README.md", "python")[0]
        + "print(sg.functional.contrast_kernel(x), sg.__file__)"
    )
    output = run(
        sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert output.startswith("{'0': tensor(")
    kernel, file = output.splitlines()[-1].split(maxsplit=1)
    assert file == str(site / "sidegrad/__init__.py")
    assert (kernel == "tiled") == (source != "a wheel" or shutil.which("c++") is None)
    assert (site / "sidegrad/py.typed").is_file()
