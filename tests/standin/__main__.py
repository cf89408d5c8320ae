"""Run a script, with its flags, in a process that has the stand-in."""

import runpy
import sys
from pathlib import Path

from tests import standin

standin.load()
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
