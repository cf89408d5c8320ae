import inspect
import re

import pytest

import sidegrad as sg
from tests.project import ROOT, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_reference_has_every_public_name_with_its_true_signature():
    reference = (ROOT / "docs/api.md").read_text()
    for module in (sg, sg.feedback, sg.functional, sg.objectives):
        for name in module.__all__:
            value, path = getattr(module, name), f"sg{module.__name__[8:]}.{name}"
            assert f"`{path}" in reference
            if shown := re.search(rf"### `{path}(\(.*\))`", reference):
                parameters = inspect.signature(value).parameters.values()
                bare = [p.replace(annotation=p.empty) for p in parameters]
                assert shown[1] == str(inspect.Signature(bare))
