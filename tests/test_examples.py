import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.fixture
def idx_folder(tmp_path):
    """A tiny data set in Fashion-MNIST's format; one half is compressed."""
    for part, pack, suffix in [("train", gzip.compress, ".gz"), ("t10k", bytes, "")]:
        for kind, shape in [("images", (12, 28, 28)), ("labels", (12,))]:
            values = np.random.default_rng(0).integers(10, size=shape, dtype=np.uint8)
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            path = tmp_path / f"{part}-{kind}-idx{len(shape)}-ubyte{suffix}"
            path.write_bytes(pack(header + values.tobytes()))
    return tmp_path


def accuracies(output):
    return [float(word[:-1]) for word in output.split() if word.endswith("%")]


def test_founding_layer(example):
    lines = example("founding_layer.py", "--small").splitlines()
    errors = [float(line.split()[-1]) for line in lines[-4:]]
    assert max(errors) < 1e-5


def test_demo_learns_and_plots(example):
    found = accuracies(example("demo.py", "--epochs", 4, "--weight", 0.01, "--seed", 1))
    (alone, _, taught), (*trained, control) = found[:3], found[3:]
    assert taught > alone
    assert len(trained) == 4
    assert min(trained) > max(85, control)
    assert Path("out/local_losses.png").read_bytes().startswith(b"\x89PNG")


def test_demo_reads_idx_files(example, idx_folder):
    output = example("demo.py", "--fashion-mnist", idx_folder, "--epochs", 4, "--weight", 0)
    assert "Fashion-MNIST, 4 epochs" in output
    assert len(accuracies(output)) == 5


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
@pytest.mark.parametrize("kept", [None, 0, 5, -1])
def test_demo_names_a_missing_or_damaged_file(example, idx_folder, capsys, name, kept):
    path = idx_folder / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SystemExit):
        example("demo.py", "--fashion-mnist", idx_folder)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [("--device", "abacus"), ("--weight", "nan"), ("--epochs", 0), ("--plot", "a.txt")]
)
def test_demo_refuses_bad_flags_before_training(example, capsys, flags):
    with pytest.raises(SystemExit):
        example("demo.py", *flags)
    assert f"error: {flags[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("job", ["distilling", "transformer", "without-teacher", "founding", None])
def test_the_evidence_runs_and_resumes(example, idx_folder, job):
    command = ["evidence.py", job] if job else ["local_learning.py"]
    flags = ["--data", idx_folder, "--steps", 4, "--seeds", 2]
    first = example(*command, *flags)
    assert first.count(" ± ") >= 6
    kept = {path: path.stat().st_mtime_ns for path in Path("out/evidence").glob("*/*")}
    assert example(*command, *flags) == first
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


RECIPES = {
    "isolated_supcon.py": 3,
    "lenet_feedback.py": 6,
    "predsim_mlp.py": 4,
    "self_supervised.py": 2,
    "forward_forward.py": 1,
}


@pytest.fixture
def recipe(example, idx_folder):
    yield lambda script, *flags: example(script, "--data", idx_folder, "--epochs", 2, *flags)
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("script", RECIPES)
def test_a_recipe_that_is_stopped_resumes_to_the_same_state(recipe, script, monkeypatch):
    unbroken, replace = recipe(script, "--out", "unbroken"), Path.replace
    assert len(accuracies(unbroken)) == RECIPES[script]

    def stop_after_saving(*paths):
        replace(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop_after_saving)
        with pytest.raises(KeyboardInterrupt):
            recipe(script, "--out", "resumed")
    (stopped,) = Path("resumed").iterdir()
    assert torch.load(stopped)["epochs"] == 1
    assert recipe(script, "--out", "resumed").endswith(unbroken)
    states = [torch.load(Path(folder, stopped.name))["net"] for folder in ("unbroken", "resumed")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [("--epochs", 0), ("--rate", -1), ("--data", "nowhere")])
def test_recipes_refuse_bad_flags(recipe, capsys, flags):
    with pytest.raises(SystemExit):
        recipe("lenet_feedback.py", *flags)
    assert "error: " in capsys.readouterr().err


def test_fine_tuning_learns_and_saves(example):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained("start")
    steps = example("finetune_resnet50.py", "--model", "start", "--steps", 20).splitlines()[:-1]
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1])
    assert transformers.AutoConfig.from_pretrained("out/resnet").num_labels == 10
