"""Run a script, with its flags, in a process that has the stand-in."""

import atexit
import runpy
import sys
import time

from tests import standin

standin.load()
# A device's thread frees its last graph after backward returns, and aborts if Python has ended.
atexit.register(time.sleep, 0.3)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
