"""The bytes of `objectives.py`: python -m tests.standin benchmarks/objective_bytes.py --device gpu"""

import objectives

if __name__ == "__main__":
    objectives.main()
