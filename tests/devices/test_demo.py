import re

import pytest
import torch

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]


def test_the_demo_gives_what_it_gives_on_the_host(recipe):
    for package in ("matplotlib", "sklearn", "tqdm"):
        pytest.importorskip(package)
    with torch.device("cpu"):  # as in a user's run, the model and the batches are drawn there
        outputs = [recipe("digits", "--epochs", 1, *flags) for flags in ([], ["--device", "cpu"])]
    for pattern, tolerance in ((r"(\d+\.\d+)%", 3), (r"-> (\d+\.\d+)", 0.03)):
        ours, hosts = (list(map(float, re.findall(pattern, output))) for output in outputs)
        assert len(ours) >= 5
        assert ours == pytest.approx(hosts, abs=tolerance)
