"""What the benchmarks of memory against depth share."""

from torch import nn

from benchmarks.common import measuring


def conv_block(channels):
    conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def compare(build, methods, depths, timed_depth, args, plot):
    """Print each method's time and memory, and plot the memory. The first is the baseline."""
    memory = {
        method: {d: measuring.step_megabytes(build, args.device, method, d) for d in depths}
        for method in methods
    }
    measuring.keep_freed_memory()
    steps = {method: build(args.device, method, timed_depth) for method in methods}
    times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=2)
    rows = []
    for method, columns in measuring.time_columns(times, methods[0], digits=0).items():
        shallow, deep = memory[method][depths[0]], memory[method][depths[-1]]
        sizes = [f"{shallow[i]:,.0f} / {deep[i]:,.0f}" for i in (0, 1)]
        rows.append([method, *columns, *sizes])
    ends = f"{depths[0]} / {depths[-1]} deep (MB)"
    header = ["Method", f"Time, {timed_depth} deep (ms)", "Ratio"]
    measuring.print_table([*header, f"Extra memory, {ends}", f"Whole process, {ends}"], rows)
    lines = {method: {d: rise for d, (rise, _) in each.items()} for method, each in memory.items()}
    measuring.plot(lines, "depth", "extra memory of a step (MB)", args.plots / plot)
