"""The laboratory, on a few images of noise."""

import copy
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.cifar import curves, data, training
from recipes.cifar.methods import METHODS, STUDIES
from recipes.cifar.models import MODELS


@pytest.fixture
def lab(recipe, folder):
    common = "--data", folder, "--epochs", 1, "--batch", 6, "--width", 0.125
    return lambda *flags, model="resnet14": recipe(f"cifar10 {model}", *common, *flags)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.exhaustive
def test_each_method_gives_a_row_and_a_plot(lab, method):
    printed = lab("--methods", method, "--views", 2)
    (table,) = Path("out/cifar").glob("*/table.md")
    assert f"| {method} | 0.2 |" in table.read_text()
    assert table.read_text() in printed
    assert table.with_name("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("study", "model"), [("heads", "plain6"), ("added-losses", "residual30")])
def test_a_study_gives_a_row_for_each_of_its_methods(lab, study, model):
    assert lab("--methods", study, model=model).count("| 0.2 |") == len(STUDIES[study])


@pytest.mark.parametrize("model", ["resnet32", "resnet18", "vgg8b"])
@pytest.mark.exhaustive
def test_the_other_nets_with_few_labels(lab, model):
    flags = "--methods", "auglocal", "contrast-layer", "--views", 2, "--labels", 0.3, "--batch", 18
    assert lab(*flags, model=model).count("| 0.2 |") == 2


@pytest.mark.parametrize("method", ["backprop", "pyramid"])
@pytest.mark.exhaustive
def test_a_gpu_without_bfloat16_trains_in_float16_with_a_scaler(lab, method, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation
    )
    half, scales = training.half_type(torch.device("cuda")), []
    monkeypatch.setattr(training, "half_type", lambda _: half)
    monkeypatch.setattr(
        training.Run, "accuracy", lambda run, _: scales.append(run.scaler.get_scale()) or 0.0
    )
    lab("--methods", method)
    assert half is torch.float16
    assert 1 < scales[-1] <= 2**16


def test_the_nets_have_their_published_sizes():
    with torch.device("meta"):
        sizes = {
            name: sum(p.numel() for p in make(10, 1).parameters()) for name, make in MODELS.items()
        }
    found = [round(sizes[name] / 1e6, 1) for name in ("resnet32", "resnet110", "resnet18")]
    assert found == [0.5, 1.7, 11.2]


OWN_STEP = """
import torch, sidegrad as sg
from recipes.cifar.methods import Method

def step(run, x, y):
    run.optimizer.zero_grad()
    run.net(x, return_local_loss=True)[1].backward()
    run.optimizer.step()

def build(job):
    net = sg.attach(job.model, {"0.0": sg.objectives.Hebbian()})
    return Method(net, lambda rate: torch.optim.Adam(net.parameters(), rate, fused=True), step)

def scheduled(job):
    def stepping(run, x, y):
        step(run, x, y)
        run.state[0].step()
        run.net.weights["0.0"] *= 0.9

    net = build(job).net
    halving = lambda run: [torch.optim.lr_scheduler.StepLR(run.optimizer, 3, 0.5)]
    return Method(net, lambda rate: torch.optim.Adam(net.parameters(), rate), stepping, halving)

def by_depth(job):
    blocks = list(enumerate(job.model))
    groups = lambda rate: [{"params": b.parameters(), "lr": rate * 0.8**k} for k, b in blocks]
    return Method(sg.attach(job.model), lambda rate: torch.optim.SGD(groups(rate)))

def stepping_blocks(job, rate=None):
    reach = sg.Isolated(optimizer=lambda own: torch.optim.SGD(own, rate or job.rate))
    return sg.attach(job.model, {job.blocks[0]: sg.objectives.CrossEntropy(10)}, reach=reach)

def fixed_blocks(job):
    return stepping_blocks(job, 0.1)

def logging(job):
    def log(run, epoch):
        torch.ones(10**7)
        print("logged", epoch, torch.rand(()) < 2, run.net.eval().training)

    return Method(sg.attach(job.model), after_epoch=log)
"""


def first_weights():
    return [
        torch.load(path)["model.0.0.weight"]
        for path in sorted(Path("out").glob("*/*/*.weights.pt"))
    ]


@pytest.mark.parametrize("method", ["by_depth", "stepping_blocks"])
def test_the_rate_reaches_groups_and_blocks(lab, method):
    Path("mine.py").write_text(OWN_STEP)
    lab("--methods", f"mine.py:{method}", "--rates", 0.1, 1e-30)
    moved, still = first_weights()
    assert (moved - still).abs().max() > 1e-4


def test_rates_that_cannot_reach_the_blocks_are_refused(lab):
    Path("mine.py").write_text(OWN_STEP)
    with pytest.raises(SystemExit, match=r"lr=job\.rate"):
        lab("--methods", "mine.py:fixed_blocks", "--rates", 0.1, 0.2)


def test_a_step_whose_state_is_unknown_is_not_interrupted(lab):
    Path("mine.py").write_text(OWN_STEP)
    assert "| mine.py:build | 0.2 |" in lab("--methods", "mine.py:build", "--minutes", 0)


def test_a_callback_and_curves_change_neither_the_weights_nor_the_memory(lab):
    Path("mine.py").write_text(OWN_STEP)
    lab("--methods", "backprop", "--epochs", 2)
    printed = lab("--methods", "mine.py:logging", "--epochs", 2, "--curves")
    assert printed.count("logged") == 2
    torch.testing.assert_close(*first_weights(), rtol=0, atol=0)
    memories = [json.loads(path.read_text())[2] for path in Path("out").glob("*/*/*.json")]
    assert memories[0] == memories[1]
    (table,) = Path("out").glob("*/*/*.curves.csv")
    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    assert [row[:2] for row in rows] == [[epoch, str(k)] for epoch in "12" for k in range(7)]
    assert all(float(row[3]) < 0.2 for row in rows)  # backprop's angle to itself


@pytest.mark.parametrize("method", ["pyramid", "mine.py:stepping_blocks"])
def test_the_angle_of_an_isolated_block(lab, method):
    Path("mine.py").write_text(OWN_STEP)
    lab("--methods", method, "--curves")
    (table,) = Path("out").glob("*/*/*.curves.csv")
    assert 10 < float(table.read_text().splitlines()[1].split(",")[3]) < 170


def test_a_probe_and_a_rank():
    labels = torch.arange(40) % 4
    rows = torch.eye(4, 9).double()[labels]
    assert curves.probe_accuracy(rows, labels, rows, labels) == 100
    assert curves.effective_rank(rows) == pytest.approx(3)


def test_a_method_runs_again_when_a_module_that_it_imports_changes(lab, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("helpers").mkdir()
    Path("helpers/outer.py").write_text("from . import inner\n")
    Path("mine.py").write_text(
        "def build(job):\n    import helpers.outer, sidegrad as sg\n    return sg.attach(job.model)"
    )
    for text, runs in (("a = 1", 1), ("a = 1", 1), ("a = 2", 2)):
        Path("helpers/inner.py").write_text(text)
        lab("--methods", "mine.py:build")
        assert len(first_weights()) == runs


def test_a_jfif_image_is_read(folder):
    Image.new("RGB", (32, 32)).save(folder / "test/class 0/1.jfif", "JPEG")
    assert len(data.load("cifar10", folder, False, "cpu")[2].labels) == 11


def test_a_method_brings_its_own_optimizer_and_step(lab):
    Path("mine.py").write_text(OWN_STEP)
    lab("--methods", "mine.py:build", "--rates", 1e-30), lab("--methods", "mine.py:build")
    a, b = map(torch.load, Path("out/cifar").glob("*/*.weights.pt"))
    moved = [k for k in a if k.endswith(("weight", "bias")) and not torch.equal(a[k], b[k])]
    assert moved == ["model.0.0.weight"]


@pytest.mark.parametrize("method", ["pyramid", "mine.py:scheduled", "mine.py:by_depth"])
@pytest.mark.exhaustive
def test_a_run_that_is_stopped_resumes_to_the_same_state(lab, monkeypatch, method):
    ends, accuracy = [], training.Run.accuracy

    def noting(run, split):
        ends.append(copy.deepcopy([run.net.state_dict(), run.optimizer_states()]))
        return accuracy(run, split)

    monkeypatch.setattr(training.Run, "accuracy", noting)
    Path("mine.py").write_text(OWN_STEP)
    flags = "--methods", method, "--epochs", 2, "--batch", 9
    lab(*flags, "--out", "unbroken")
    for _ in range(3):  # each takes one of the four steps
        assert "Saved and stopped" in lab(*flags, "--minutes", 0)
    printed = lab(*flags)
    torch.testing.assert_close(ends[-1], ends[0], rtol=0, atol=0)
    assert lab(*flags) == printed
    assert len(ends) == 4


def test_validation_alone_picks_the_rate(lab):
    flags = "--methods", "backprop", "--seeds", 2, "--rates", 0.1, 0.3
    lab(*flags[:4], "--rates", 0.1), lab(*flags[:4], "--rates", 0.3)
    for path in Path("out/cifar").glob("*/*.json"):
        scores = [60, 10] if "rate0.3" in path.name else [50, 90]
        path.write_text(json.dumps([*scores, 1, 1]))
    assert "| backprop | 0.3 | 60.0 ± 0.0 | 10.0 ± 0.0 |" in lab(*flags)


def test_a_method_from_a_file_runs_again_when_it_or_the_test_images_change(lab, folder):
    text = "import sidegrad as sg\ndef build(job):\n    return sg.attach(job.model, {})\n"
    objectives = "{job.blocks[0]: sg.objectives.CrossEntropy(10)}"
    counts = []
    for weight, spoils in ((1, False), (1, False), (2, False), (2, True)):
        Path("mine.py").write_text(text.format(f"{objectives}, weight={weight}"))
        if spoils:
            Image.new("RGB", (32, 32)).save(folder / "test/class 0/0.png")
        assert "| mine.py:build | 0.2 |" in lab("--methods", "mine.py:build")
        counts.append(len(list(Path("out/cifar").glob("*/*.json"))))
    assert counts == [1, 1, 2, 3]
    weights = torch.load(next(Path("out/cifar").glob("*/*.weights.pt")))
    assert any(key.startswith("objectives.") for key in weights)


def test_a_run_that_diverges_says_so_and_is_not_chosen(lab):
    flags = "--methods", "backprop", "--rates", 1e38
    assert "| backprop | 1e+38 | diverged | diverged |" in lab(*flags)
    assert "| backprop | 0.1 |" in lab(*flags, 0.1)


@pytest.mark.parametrize("size", [0, 20, 5000])
def test_a_file_that_is_not_whole_is_named(lab, size):
    for pattern, more in (("*0.pt", ("--minutes", 0)), ("*.json", ())):
        lab("--methods", "backprop", *more)
        (path,) = Path("out/cifar").glob(f"*/{pattern}")
        path.write_bytes(path.read_bytes()[:-1][:size])
        with pytest.raises(SystemExit, match=f"{path.name} is not whole"):
            lab("--methods", "backprop")
        path.unlink()


@pytest.mark.parametrize("name", ["0.bmp", "0.webp", "0.tiff", "0.gif", "inner/0.png", "deep.png"])
def test_other_formats_subfolders_and_16_bits(folder, name):
    place, grey = folder / "test/class 0", np.arange(1024, dtype=np.uint16).reshape(32, 32) // 4
    (place / "0.png").unlink()
    (place / name).parent.mkdir(exist_ok=True)
    pixels = grey * 257 if name == "deep.png" else grey.astype(np.uint8)
    Image.fromarray(pixels).save(place / name, lossless=True)
    assert (data.load("cifar10", folder, False, "cpu")[2].images[0].numpy() == grey).all()


def test_a_view_is_a_random_crop_or_its_flip():
    image = torch.rand(1, 3, 32, 32)
    padded = torch.nn.functional.pad(image, [4] * 4, "reflect")[0]
    crops = [padded[:, i : i + 32, j : j + 32] for i in range(9) for j in range(9)]
    crops = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    matches = (
        (data.cropped_and_flipped(image.expand(40, -1, -1, -1))[:, None] == crops).flatten(2).all(2)
    )
    assert matches.any(1).all()
    assert matches[:, :81].any()
    assert matches[:, 81:].any()


def test_other_files_and_forms_of_image_are_taken_in_stride(folder):
    place, clean = folder / "test/class 0", data.load("cifar10", folder, False, "cpu")
    (place / "._0.png").write_bytes(b"a resource fork")
    (place / "Thumbs.db").touch()
    (folder / "train/.cache").mkdir()
    Image.open(place / "0.png").convert("RGBA").save(place / "0.PNG")
    (place / "0.png").unlink()
    torch.testing.assert_close(data.load("cifar10", folder, False, "cpu"), clean)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: (p / "0.png").write_bytes((p / "0.png").read_bytes()[:99]), "not a whole image"),
        (lambda p: Image.new("RGB", (64, 64)).save(p / "big.png"), "32 x 32 pixels"),
        (lambda p: (p / "0.png").unlink(), "has no image file"),
        (lambda p: p.rename(p.with_name("other")), "is in only one of"),
        (lambda p: p.with_name("extra").mkdir(), "Expected 10 folders"),
        (lambda p: p.parents[1].rename("gone"), "no train/<class>"),
    ],
)
def test_it_says_what_is_wrong_with_the_data(lab, folder, capsys, spoil, message):
    spoil(folder / "test/class 3")
    with pytest.raises(SystemExit):
        lab()
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_torchvisions_arrays_are_read(tmp_path, monkeypatch):
    images = np.arange(10 * 3072).astype(np.uint8).reshape(10, 32, 32, 3)
    if find_spec("torchvision") is None:
        monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=SimpleNamespace()))
    from torchvision import datasets

    found = SimpleNamespace(data=images, targets=list(range(10)))
    monkeypatch.setattr(datasets, "CIFAR100", lambda *_, download: found, raising=False)
    train, validation, test = data.load("cifar100", tmp_path, False, "cpu")
    assert sorted([*train.labels, *validation.labels]) == list(range(10))
    assert test.images[4, 2, 1, 0] == images[4, 1, 0, 2]


@pytest.mark.parametrize(
    "flags",
    [
        ("--epochs", 0),
        ("--labels", 2),
        ("--step", "graph"),
        ("--methods", "contrast-last"),
        ("--methods", "none"),
        ("--methods", "none.py:build"),
    ],
)
def test_bad_flags_are_refused(lab, capsys, flags):
    with pytest.raises(SystemExit):
        lab(*flags)
    assert "error: " in capsys.readouterr().err
