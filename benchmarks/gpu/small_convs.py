"""The conv net that waits for the host, beside hooks, eager and as a CUDA graph."""

from functools import cache, partial

from benchmarks.common import measuring
from benchmarks.gpu import gpu_rows
from benchmarks.steps import host_convs

steps_on = cache(host_convs.steps_on)


def build(objective, method, mode, args):
    step = steps_on(args.device, objective)[method]
    return gpu_rows.replayed(step, args) if mode == "CUDA graph" else step


def main():
    args, jobs = measuring.flags(__doc__, rounds=50), []
    methods = host_convs.BASELINE, '`"upstream"`', host_convs.SECOND, '`"layer"`'
    for mode in ("eager", "CUDA graph"):
        for objective in host_convs.FORMULAS:
            names = {method: f"{objective}, {method}, {mode}" for method in methods}
            jobs.append(
                [gpu_rows.Row(n, partial(build, objective, m, mode)) for m, n in names.items()]
            )
    raise SystemExit(gpu_rows.table("16 tiny convs", jobs, args))


if __name__ == "__main__":
    main()
