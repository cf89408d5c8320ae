"""Run a script, with its flags, in a process that has the stand-in."""

import runpy
import sys

from tests import standin

standin.load()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
