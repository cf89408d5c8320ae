"""Check and time sidegrad on a GPU, from a plain checkout, within 8 minutes.

It installs and builds nothing, and needs torch, einops, numpy and pytest. Each result is printed
and added to a report as soon as it is known. A part may use the time that earlier ones have left.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAND_IN = "gpu"
SECONDS, GRACE = 470, 8
INCOMPLETE = 75  # as in gpu_rows.py
LEFT = "the seconds that are left"


def parts(device, small):
    """Each part's title, the second by which it must end, and its command."""
    python = [sys.executable, "-u"]
    script = [*python, "-m", "tests.standin"] if device == STAND_IN else python
    flags = ["--device", device, *(["--small"] if small else [])]
    tests = [p for p in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.device" in p.read_text()]
    pytest = ["-m", "pytest", "-q", "--tb=short", "--failures-at-once", "-W", "default", *flags[:2]]
    if find_spec("xdist") is not None:
        pytest += ["--numprocesses", str(min(8, os.cpu_count() or 1))]
    kernels = ["tests/kernels/test_triton.py", "tests/kernels/test_kernels.py"]
    timed = [*flags, "--seconds", LEFT]
    return [
        ("The Triton kernels", 50, [*script, "benchmarks/gpu/kernel.py", *flags]),
        ("The host-bound conv net", 90, [*script, "benchmarks/gpu/small_convs.py", *timed]),
        ("The contrastive loss", 170, [*script, "benchmarks/gpu/loss.py", *timed]),
        ("The device tests", 270, [*python, *pytest, "-m", "device", *tests]),
        ("ResNet steps", 380, [*script, "benchmarks/gpu/resnets.py", *timed]),
        ("The kernels' tests", 420, [*python, *pytest, *kernels]),
        ("The founding layer", 435, [*script, "examples/founding_layer.py", *flags]),
        ("Transformer steps", SECONDS, [*script, "benchmarks/gpu/transformer_steps.py", *timed]),
    ]


def end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def run(command, limit, write, device):
    """Pass on the command's output line by line. Returns how it ended."""
    paths = [ROOT / "src", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    env |= {"TRITON_INTERPRET": "1"} if device == "cpu" else {}  # before torch imports triton
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A shell's background job ignores interrupts, and its children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **output) as process:
        # An interrupted pytest still prints its summary. The kill also ends a part's own workers.
        interrupt = threading.Timer(limit, process.send_signal, [signal.SIGINT])
        kill = threading.Timer(limit + GRACE, end_group, [process.pid])
        interrupt.start(), kill.start()
        try:
            for line in process.stdout:
                write(line)
            process.wait()
        finally:
            interrupt.cancel(), kill.cancel()
            end_group(process.pid)
    seconds = time.monotonic() - start
    is_late = process.returncode == INCOMPLETE or seconds >= limit
    verdict = "passed" if process.returncode == 0 else "incomplete" if is_late else "FAILED"
    return f"{verdict} after {seconds:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help=f'default: cuda; also cpu, or the stand-in "{STAND_IN}"')
    add("--small", action="store_true", help="small sizes, to try the command without a GPU")
    add("--out", type=Path, default=ROOT / "out", help="the report's folder; default: out")
    add(
        "--parts",
        type=int,
        nargs="+",
        choices=range(1, 9),
        default=range(1, 9),
        help="default: all",
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    verdicts, start = [], time.monotonic()
    chosen = [parts(args.device, args.small)[number - 1] for number in sorted(args.parts)]
    with (args.out / f"{args.device.replace(':', '')}.md").open("w", encoding="utf-8") as report:

        def write(text):
            for file in (sys.stdout, report):
                print(text, end="", file=file, flush=True)

        for title, end, command in chosen:
            end = SECONDS if args.small or title == chosen[-1][0] else end
            limit = end - (time.monotonic() - start)
            if limit < 2:
                verdicts.append(f"{title}: incomplete, with no time left.\n")
                continue
            command = [str(limit - 2) if word == LEFT else word for word in command]
            write(f"\n## {title}\n\n")
            verdicts.append(f"{title}: {run(command, limit, write, args.device)}.\n")
            write(f"\n{verdicts[-1]}")
        write(f"\n## Summary\n\n{''.join(verdicts)}")
    raise SystemExit(not all(": passed" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
