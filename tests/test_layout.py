import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import sidegrad

ROOT = Path(sidegrad.__file__).parent
ORDER = [
    "__init__",
    "integrations/transformers",
    "distributed",
    "_audit",
    "_api",
    "functional",
    "_compiled",
    "targets",
    "_isolation",
    "feedback",
    "_engine",
    "_loop",
    "_reach",
    "objectives",
    "heads",
    "_kernels",
    "_toolkit",
    "_layout",
    "_masks",
    "_resizing",
    "_protocol",
    "_runs",
    "integrations",
    "_torch",
    "_text",
    "_checks",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", ORDER)
def test_imports_run_one_way(part):
    files = list((ROOT / part).rglob("*.py")) or [ROOT / f"{part}.py"]
    files = [f for f in files if part != "integrations" or f.stem.startswith("_")]
    names = [name.split(".") for file in files for name in imports_of(file)]
    used = {name[1] for name in names if name[0] == "sidegrad"}
    apart = (
        {"objectives", "feedback"} if part in ("_api", "_isolation", "_engine", "_reach") else set()
    )
    assert used <= set(ORDER[ORDER.index(part) :]) - apart


def test_every_part_has_its_place():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == {
        part.partition("/")[0] for part in ORDER
    }


def test_only_a_run_or_a_local_loss_assigns_to_its_own_fields():
    written = [
        (path.name, ast.unparse(node))
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    assert ("run.py", "self.output") in written
    assert [each for each in written if each[1].startswith(("run.", "self.run.", "loss."))] == []


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert "Probe" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_only_integrations_names_other_libraries():
    names = re.compile(r"transformers|timm|GPT-2|TRL|torchvision|DeepSpeed|Lightning|PEFT|MONAI")
    naming = set()
    for path in ROOT.rglob("*.py"):
        tree = ast.parse(path.read_text())
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        if any(names.search(str(text)) for text in texts):
            naming.add(path.relative_to(ROOT).parts[0])
    assert naming == {"integrations"}


@pytest.mark.parametrize("part", ["_engine", "_loop", "_layout.py", "_protocol.py", "heads"])
def test_the_eager_path_does_not_ask_whether_torch_is_compiling(part):
    files = list((ROOT / part).rglob("*.py")) or [ROOT / part]
    assert [file.name for file in files if "_compiling()" in file.read_text()] == []
