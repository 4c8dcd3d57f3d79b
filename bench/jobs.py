"""Times whole jobs with default settings, in plain Python, under torch.compile and under treetrace.

The jobs that only serve one model's tensors are also run in ONNX Runtime, through torch's exporter.

first   from wrapping to the first result, imports included
stall   the longest step
total   all the steps
steady  a step once compiling has ended

The first three are wall time in a new process with an empty compiler cache, so the machine must be idle.
For the last, the sides take turns in one process.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from . import ROOT, models, scripts

JOBS = {name[4:]: job for name, job in (vars(models) | vars(scripts)).items() if name.startswith("job_")}
FIGURES = "first", "stall", "total", "steady"
SIDES = "plain", "torch", "treetrace", "onnxruntime"
EXPORTED = "embed", "classify"
PATIENCE = 240  # In seconds. After that a job takes no more steps.


def in_onnx_runtime(model):
    """The first call exports. Tensors of integers are taken to be tokens, whose sizes change."""
    session = structure = None

    def run(*args, **kwargs):
        nonlocal session, structure
        inputs = [*args, *kwargs.values()]
        if session is None:
            import onnxruntime

            structure, auto = pytree.tree_structure(model(*args, **kwargs)), torch.export.Dim.AUTO
            with torch.inference_mode(False):
                args, kwargs = pytree.tree_map(
                    lambda x: torch.cat([x, x][: 2 - x.is_floating_point()]), (args, kwargs)
                )
                shapes = [None if x.is_floating_point() else (auto, auto) for x in inputs]
                program = torch.onnx.export(model, args, kwargs=kwargs, dynamic_shapes=shapes, verbose=False)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs)}
        return pytree.tree_unflatten(list(map(torch.from_numpy, session.run(None, feed))), structure)

    return run


def started(name: str, side: str):
    """The job's step and count, and the seconds that wrapping took."""
    spent, others = [], {"plain": lambda fn: fn, "onnxruntime": in_onnx_runtime}

    def wrap(fn):
        began = time.perf_counter()
        wrapped = (
            others[side](fn) if side in others else __import__(side).compile(fn, mode=os.getenv("BENCH_MODE"))
        )
        spent.append(time.perf_counter() - began)
        return wrapped

    def finished_step(i):
        result = step(i)
        torch.get_device_module(models.DEVICE).synchronize()
        return result

    torch.manual_seed(0)
    with models.DEVICE:
        step, count = JOBS[name](wrap)
    return finished_step, count, sum(spent)


def cold(name: str, side: str) -> dict:
    step, count, wrapping = started(name, side)
    times, results, end = [], [], time.perf_counter() + PATIENCE
    while len(times) < count and (began := time.perf_counter()) < end:
        result = step(len(times))
        times.append(time.perf_counter() - began)
        results += result.flatten()[:50].tolist() if len(times) <= 5 else []
    times[0] += wrapping
    figures = {"first": times[0], "stall": max(times), "results": results}
    return figures | ({"total": sum(times)} if len(times) == count else {})


def steady(name: str, *sides: str) -> dict:
    steps = {side: started(name, side) for side in sides}
    batch, times = range(max(3, steps["plain"][1] // 40)), {side: [] for side in sides}
    for turn in range(13):
        for side, (step, *_) in steps.items():
            began = time.perf_counter()
            for i in batch:
                step(i)
            times[side].append((time.perf_counter() - began) / len(batch))
        if turn < 3:
            __import__("treetrace").wait()
    return {side: statistics.median(found[6:]) for side, found in times.items()}


def probe() -> dict:
    """What Inductor learns of the machine, once for all its programs."""
    torch.compile(lambda x: x.sin())(torch.ones(3, device=models.DEVICE))
    return {}


def apart(cache: Path, threads: int, *words: str) -> dict:
    """One of the functions above, in a new process. Empty if it fails."""
    command = [sys.executable, "-m", "bench.jobs", f"--threads={threads}", "--inside", *words]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(*words, "fails:", *done.stderr.splitlines()[-1:], file=sys.stderr)
    return {} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def measure(name: str, folder: Path, threads: int) -> dict[str, dict]:
    sides = SIDES if name in EXPORTED and os.environ["BENCH_DEVICE"] == "cpu" else SIDES[:3]
    caches = {side: shutil.copytree(folder / "probes", folder / name / side) for side in sides}
    found = {side: apart(caches[side], threads, "cold", name, side) for side in sides}
    ended = [side for side in sides if "total" in found[side]]
    for side in ended:
        shutil.copytree(caches[side], folder / name / "all", dirs_exist_ok=True)
    for side, seconds in apart(folder / name / "all", threads, "steady", name, *ended).items():
        found[side]["steady"] = seconds
    torch.testing.assert_close(found["treetrace"]["results"], found["plain"]["results"], rtol=2e-3, atol=2e-4)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", choices=JOBS, default=list(JOBS), help="only these jobs")
    parser.add_argument("--threads", type=int, default=1, help="of the job; compilers may use every core")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--mode", default="default", help="of both compilers, such as reduce-overhead")
    parser.add_argument("--inside", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        torch.set_num_threads(args.threads)
        action = {"cold": cold, "steady": steady, "probe": probe}[args.inside[0]]
        return print(json.dumps(action(*args.inside[1:])))

    os.environ.update(BENCH_DEVICE=args.device, BENCH_MODE=args.mode)
    # As pip does for torch. Otherwise, under PYTHONDONTWRITEBYTECODE, each job would parse our source anew.
    for folder in "api", "core", "plugins", "pytree", "variables":
        compileall.compile_dir(ROOT / folder, quiet=1)
    ratios = {figure: [] for figure in FIGURES}
    print(
        "| seconds: plain Python / torch.compile / treetrace / ONNX Runtime |",
        " | ".join(FIGURES),
        "|\n|---" + "|---" * 4 + "|",
    )
    with tempfile.TemporaryDirectory() as folder:
        apart(Path(folder, "probes"), args.threads, "probe")
        for name in args.k:
            _, theirs, ours, *_ = sides = measure(name, Path(folder), args.threads).values()
            cells = [" / ".join(f"{side[x]:.3g}" if x in side else "-" for side in sides) for x in FIGURES]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
            for figure in ratios.keys() & theirs.keys() & ours.keys():
                ratios[figure].append(theirs[figure] / ours[figure])
    means = [f"{statistics.geometric_mean(found):.2f}x" if found else "-" for found in ratios.values()]
    print("| geometric mean of torch.compile's time over ours |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
