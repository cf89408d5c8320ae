import gzip
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, device):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [script, "--device", str(device), *map(str, flags)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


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


def test_founding_layer(run):
    errors = [float(line.split()[-1]) for line in run("founding_layer.py").splitlines()[-4:]]
    assert max(errors) < 1e-5


def test_demo_learns_and_plots(run):
    found = accuracies(run("demo.py", "--epochs", 4, "--weight", 0.01, "--seed", 1))
    assert len(found) == 3
    assert min(found) > 85
    assert Path("out/local_losses.png").read_bytes().startswith(b"\x89PNG")


def test_demo_reads_idx_files(run, idx_folder):
    output = run("demo.py", "--fashion-mnist", idx_folder, "--epochs", 4, "--weight", 0)
    assert "Fashion-MNIST, 4 epochs" in output
    assert len(accuracies(output)) == 3


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
@pytest.mark.parametrize("kept", [None, 0, 5, -1])
def test_demo_names_a_missing_or_damaged_file(run, idx_folder, capsys, name, kept):
    path = idx_folder / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SystemExit):
        run("demo.py", "--fashion-mnist", idx_folder)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [("--device", "abacus"), ("--weight", "nan"), ("--epochs", 0), ("--plot", "a.txt")]
)
def test_demo_refuses_bad_flags_before_training(run, capsys, flags):
    with pytest.raises(SystemExit):
        run("demo.py", *flags)
    assert f"error: {flags[0]}" in capsys.readouterr().err
