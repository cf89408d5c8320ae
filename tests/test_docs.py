import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad._kernels.contrast import Contrast
from tests.project import ROOT, snippets

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
NUMBER = r"(?<![\w.-])\d+(?:,\d{3})*(?:\.\d+)?"


def as_case(page):
    needs_peers = "torchvision" in "".join(snippets(page, "python"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.peers] * needs_peers)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if snippets(page, "python")])
def test_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for snippet in snippets(page, "python"):
        exec(compile(snippet, str(page), "exec"), namespace)
    assert namespace["sg"] is sg
    if page.parent.name == "tutorials":  # it prints and draws what it shows, on any machine
        printed, (shown,) = capsys.readouterr().out, snippets(page, "text")
        assert re.sub(NUMBER, "", printed) == re.sub(NUMBER, "", shown)
        found, expected = (list(map(float, re.findall(NUMBER, text))) for text in (printed, shown))
        assert found == pytest.approx(expected, rel=0.06)
        (plot,) = Path().glob("*.png")
        assert f"(../plots/{plot.name})" in page.read_text()


def test_the_readme_s_losses_are_evaluated_inside_backward(monkeypatch):
    passes, contrast = [], Contrast.loss

    def loss(*args):
        passes.append(torch._C._current_graph_task_id())
        return contrast(*args)

    monkeypatch.setattr(Contrast, "loss", loss)
    exec(snippets(ROOT / "README.md", "python")[0], {})
    assert len(passes) == 3 * 200
    assert min(passes) >= 0


def sections(page):
    """The text under each heading, by its anchor."""
    _, *parts = re.split(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def test_make_targets_links_and_paths_exist():
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    for page in PAGES:
        text = page.read_text()
        assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)
        for file, anchor in re.findall(r"\]\(([\w/.]+\.\w+)#?([\w-]*)\)", text):
            assert (page.parent / file).exists(), (page.name, file)
            assert not anchor or anchor in sections(page.parent / file), (page.name, file, anchor)
        for path in re.findall(r"\b(?:examples|recipes|benchmarks|tests)/[\w/]+\.\w+", text):
            assert (ROOT / path).exists(), (page.name, path)


def test_each_figure_of_the_readme_is_in_the_section_that_it_links_to():
    _, *bullets = sections(ROOT / "README.md")["figures"].split("\n- ")
    assert bullets
    for bullet in bullets:
        ((file, anchor),) = re.findall(r"\]\(([\w/.]+)#([\w-]+)\)", bullet)
        there = re.findall(NUMBER, sections(ROOT / file)[anchor])
        assert set(re.findall(NUMBER, bullet)) <= set(there), bullet


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
    modules = [sg, *filter(inspect.ismodule, (getattr(sg, name) for name in sg.__all__))]
    public = {n for m in modules for n in m.__all__ if getattr(m, n) not in modules}
    public |= {n for n in vars(sg.Attached) if n[0] != "_" and not hasattr(nn.Module, n)}
    assert public - listed == set()


def test_the_site_shows_every_public_name_and_each_has_a_docstring():
    reference = (ROOT / "docs/api.md").read_text()
    listed = re.search(r"members: \[(.*)\]", reference)[1].split(", ")
    public = {name: getattr(sg, name) for name in sg.__all__}
    modules = [value for value in public.values() if inspect.ismodule(value)]
    assert sorted(listed) == sorted(name for name, value in public.items() if value not in modules)
    for module in (sg, *modules):
        assert f"::: {module.__name__}\n" in reference
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_workflow_runs_the_oldest_and_the_newest_torch():
    oldest, beyond = re.search(
        r'"torch>=2\.(\d+),<2\.(\d+)"', (ROOT / "pyproject.toml").read_text()
    ).groups()
    matrix = re.search(r"torch: \[(.*)\]", (ROOT / ".github/workflows/ci.yml").read_text())[1]
    assert re.findall(r'"2\.(\d+)\.', matrix) == [oldest, str(int(beyond) - 1)]
