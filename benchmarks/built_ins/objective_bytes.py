"""The bytes that `objectives.py` counts on the stand-in device, for `run.py`."""

from benchmarks.built_ins import objectives

if __name__ == "__main__":
    objectives.main()
