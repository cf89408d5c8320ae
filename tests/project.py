"""The checkout's files, and commands that run in it."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
    return result.stdout
