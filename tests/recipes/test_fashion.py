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


@pytest.mark.exhaustive
def test_demo_learns_and_plots(recipe):
    found = accuracies(recipe("digits", "--epochs", 4, "--weight", 0.01, "--seed", 1))
    (alone, _, taught), (*trained, control) = found[:3], found[3:]
    assert taught > alone
    assert len(trained) == 4
    assert min(trained) > max(85, control)
    assert Path("out/local_losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("mark", ["-idx", ".idx"])
def test_demo_reads_idx_files(recipe, idx_folder, mark):
    for path in list(idx_folder.glob("*-idx*")):
        path.rename(path.with_name(path.name.replace("-idx", mark)))
    output = recipe("digits", "--fashion-mnist", idx_folder, "--epochs", 4, "--weight", 0)
    assert "Fashion-MNIST, 4 epochs" in output
    assert len(accuracies(output)) == 5


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
@pytest.mark.parametrize("kept", [None, 0, 5, -1])
def test_demo_names_a_missing_or_damaged_file(recipe, idx_folder, capsys, name, kept):
    path = idx_folder / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SystemExit):
        recipe("digits", "--fashion-mnist", idx_folder)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [("--device", "abacus"), ("--weight", "nan"), ("--epochs", 0), ("--plot", "a.txt")]
)
def test_demo_refuses_bad_flags_before_training(recipe, capsys, flags):
    with pytest.raises(SystemExit):
        recipe("digits", *flags)
    assert f"error: {flags[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("job", ["distilling", "transformer", "without-teacher", "founding"])
@pytest.mark.exhaustive
def test_the_evidence_runs_and_resumes(recipe, idx_folder, job):
    command = f"fashion-mnist {job}"
    flags = ["--data", idx_folder, "--steps", 4, "--seeds", 2]
    first = recipe(command, *flags)
    assert first.count(" ± ") >= 6
    kept = {path: path.stat().st_mtime_ns for path in Path("out/evidence").glob("*/*")}
    assert recipe(command, *flags) == first
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


RECIPES = {
    "isolated-supcon": 3,
    "lenet-feedback": 6,
    "predsim-mlp": 4,
    "self-supervised": 2,
    "forward-forward": 1,
}


@pytest.fixture
def short(recipe, idx_folder):
    common = "--data", idx_folder, "--epochs", 2
    return lambda job, *flags: recipe(f"fashion-mnist {job}", *common, *flags)


@pytest.mark.parametrize("script", RECIPES)
@pytest.mark.exhaustive
def test_a_recipe_that_is_stopped_resumes_to_the_same_state(short, script, monkeypatch):
    unbroken, replace = short(script, "--out", "unbroken"), Path.replace
    assert len(accuracies(unbroken)) == RECIPES[script]

    def stop_after_saving(*paths):
        replace(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop_after_saving)
        with pytest.raises(KeyboardInterrupt):
            short(script, "--out", "resumed")
    (stopped,) = Path("resumed").iterdir()
    assert torch.load(stopped)["epochs"] == 1
    assert short(script, "--out", "resumed").endswith(unbroken)
    states = [torch.load(Path(folder, stopped.name))["net"] for folder in ("unbroken", "resumed")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [("--epochs", 0), ("--rate", -1), ("--data", "nowhere")])
def test_recipes_refuse_bad_flags(short, capsys, flags):
    with pytest.raises(SystemExit):
        short("lenet-feedback", *flags)
    assert "error: " in capsys.readouterr().err
