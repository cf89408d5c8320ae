"""Run benchmarks, each in its own process, and write their tables and plots into the docs."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
NAMES = (
    "contrastive",
    "sizes",
    "pixels",
    "forms",
    "ranks",
    "launches",
    "instructions",
    "step",
    "host",
    "host_convs",
    "objectives",
    "objective_bytes",
    "compiled",
    "traffic",
    "main_job",
    "growth",
    "shares",
    "exits",
    "resnet",
    "views",
    "time_steps",
    "isolated",
    "stepping",
    "pipeline",
    "feedback",
    "reversible",
)


def with_results(page, name, results):
    """`page`, with `results` between the benchmark's two marks. Missing marks go at the end."""
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    if start not in page:
        page += f"\n## {name}\n\n{start}{end}"
    return re.sub(f"(?s){start}.*?{end}", lambda _: f"{start}{results}{end}", page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", help="results of others go to out/<device>/")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"Expected names among {', '.join(NAMES)}; found {', '.join(unknown)}.")
    folder = HERE.parent / ("docs" if args.device == "cpu" else f"out/{args.device}")
    folder.mkdir(parents=True, exist_ok=True)
    page = folder / "benchmarks.md"
    for name in args.names or NAMES:
        print(f"Running {name}", flush=True)
        flags = ["--device", args.device, "--plots", folder / "plots"]
        (script,) = HERE.glob(f"*/{name}.py")
        command, env = ["-m", f"benchmarks.{script.parent.name}.{name}", *flags], os.environ
        if name in ("launches", "traffic", "objective_bytes"):
            command = ["-m", "tests.standin", script, "--device", "gpu"]
            env = env | {"TRITON_INTERPRET": "1"}
        results = subprocess.check_output(
            [sys.executable, *command], cwd=HERE.parent, env=env, text=True
        )
        print(results)
        before = page.read_text("utf-8") if page.exists() else f"# Benchmarks on {args.device}\n"
        page.write_text(with_results(before, name, results), "utf-8")


if __name__ == "__main__":
    main()
