import inspect
import re

import pytest

import sidegrad as sg
from tests.project import ROOT, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_CALLED = ["sg.Attached", "sg.TreeFunction"]


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p, "python")], ids=lambda p: p.name)
def test_snippets_run(page):
    namespace = {}
    for snippet in snippets(page, "python"):
        exec(compile(snippet, str(page), "exec"), namespace)
    assert namespace["sg"] is sg


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_make_targets_and_links_exist():
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    for page in PAGES:
        assert set(re.findall(r"(?:^|`)make (\w+)", page.read_text(), re.MULTILINE)) <= set(targets)
        for file, anchor in re.findall(r"\]\(([\w/.]+)#?([\w-]*)\)", page.read_text()):
            assert (page.parent / file).exists(), (page.name, file)
            assert not anchor or anchor in anchors(page.parent / file), (page.name, file, anchor)


def test_the_reference_has_every_public_name_with_its_true_signature_and_a_meaning():
    reference = (ROOT / "docs/api.md").read_text()
    entries = dict(re.findall(r"^### `(sg[^`]*)`\n\n([^#\n]*)", reference, re.MULTILINE))
    public = {
        f"sg{module.__name__[8:]}.{name}": getattr(module, name)
        for module in (
            sg,
            sg.feedback,
            sg.functional,
            sg.objectives,
            sg.targets,
            sg.heads,
            sg.distributed,
        )
        for name in module.__all__
    }
    layers = [path for path in public if re.match(r"sg\.functional\.(linear|conv)", path)]
    headings = [
        path + ("" if path in NOT_CALLED else signature(value))
        for path, value in public.items()
        if not inspect.ismodule(value) and path not in layers
    ]
    assert sorted(entries) == sorted(headings)
    assert all(entries.values())
    for path in layers:  # they share one entry, which lists their keywords
        assert f"`{path}`" in reference
        for keyword in signature(public[path]).partition("*, ")[2][:-1].split(", "):
            assert f"| `{keyword}` |" in reference


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
