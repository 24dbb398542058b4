"""Start-up, peak memory, and inputs that keep changing their size, from ONNX files. Each run is a new process.

MiniLM is Xenova/all-MiniLM-L6-v2, which is fetched from the Hugging Face hub.
"""

import compileall
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from processes import in_new_process, status

THREADS = len(os.sched_getaffinity(0))
TEXTS = 1500
IMAGES = 200
ROUNDS = 5
FREE = {"data": {0: "batch", 2: "height", 3: "width"}}


def write_models(folder):
    import warnings

    import torch
    from huggingface_hub import hf_hub_download
    from models import MODELS, build

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), Path(folder, "MiniLM.onnx"))
    for name in ("ResNet-18", "ResNet-50"):
        model = build(MODELS[name]).eval()
        path = Path(folder, f"{name}.onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model, torch.ones(1, 3, 224, 224), path, dynamo=False, input_names=["data"], dynamic_axes=FREE
            )


def text(rng, length):
    import numpy as np

    ids = rng.integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image(rng, height, width):
    return {"data": rng.random((1, 3, height, width), "f")}


def opened(runtime, path):
    """A function from a feed to the first output."""
    if runtime == "minifw":
        import minifw

        predictor = minifw.load(path)
        return lambda feed: predictor.run(feed)[0]
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(path, options)
        return lambda feed: session.run(None, feed)[0]
    if runtime == "OpenVINO":
        from peers import on_openvino

        run = on_openvino(path, THREADS)
    else:
        from models import MODELS, build
        from runtimes import on_pytorch

        run = on_pytorch(build(MODELS[Path(path).stem]).eval())
    return lambda feed: run(feed["data"])


def first_result(runtime, path, started):
    """Seconds since the parent `started` this process, the peak memory after ten results, and a sample of one."""
    import numpy as np

    rng = np.random.default_rng(0)
    feed = text(rng, 128) if "MiniLM" in path else image(rng, 224, 224)
    run = opened(runtime, path)
    y = run(feed)
    seconds = time.time() - started
    for _ in range(10):
        run(feed)
    return seconds, status("VmHWM"), y.ravel()[:50].tolist()


def stream(runtime, path, seed):
    """Seconds in all, the memory halfway and at the end, how many inputs compiled, and a sample of the results.

    The texts' time includes the import and the load. The images' does not, since PyTorch's import would dwarf it.
    """
    import numpy as np

    rng = np.random.default_rng(seed)
    start = time.perf_counter()
    run = opened(runtime, path)
    if "MiniLM" in path:
        seconds = time.perf_counter() - start
        feeds = (text(rng, length) for length in rng.integers(4, 257, TEXTS))
    else:
        seconds = 0
        feeds = (image(rng, *sides) for sides in rng.integers(125, 325, (IMAGES, 2)))
    kernels = Path(os.environ["MINIFW_CACHE"], "kernels")
    memory, stamps, sample = [], set(), []
    for feed in feeds:
        start = time.perf_counter()
        y = run(feed)
        seconds += time.perf_counter() - start
        sample.append(float(y.flat[0]))
        memory.append(status("VmRSS"))
        stamps.add(kernels.stat().st_mtime_ns if runtime == "minifw" else 0)
    return seconds, memory[len(memory) // 2], memory[-1], len(stamps), sample


def starting(folder, name):
    from timing import check_close

    path = f"{folder}/{name}.onnx"

    def fresh(runtime):
        return in_new_process(first_result, runtime, path, time.time(), MINIFW_CACHE=f"{folder}/cache of {name}")

    cold = fresh("minifw")
    rounds = [(fresh("minifw"), fresh("onnxruntime")) for _ in range(ROUNDS)]
    check_close(name, rounds[0][0][2], rounds[0][1][2])
    ours, theirs = (statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True))
    yield f"{name}, from the start of the process to the first result", cold[0], None, ours, "onnxruntime", theirs, "s"
    if name == "ResNet-50":
        peak = max(ours[1] for ours, _ in rounds)
        yield f"{name}, peak memory", cold[1], None, peak, "OpenVINO", min(fresh("OpenVINO")[1] for _ in range(2)), "MB"


def streaming(folder, name, title, peer):
    from timing import check_close

    cache = Path(folder, f"streams of {name}")

    def fresh(runtime, seed=0):
        return in_new_process(stream, runtime, f"{folder}/{name}.onnx", seed, MINIFW_CACHE=str(cache))

    cold = fresh("minifw", seed=1)
    rounds = []
    for _ in range(ROUNDS // 2 + 1):
        for plan in cache.glob("plans/plan-*"):
            plan.unlink()
        rounds.append((fresh("minifw"), fresh(peer), fresh("minifw")))
    check_close(name, rounds[0][0][4], rounds[0][1][4])
    new, theirs, warm = (statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True))
    yield title, cold[0], new, warm, peer, theirs, "s"
    yield "Inputs among them that compile", cold[3], None, None, "", None, ""
    for when, i in [("halfway", 1), ("at the end", 2)]:
        yield f"Memory {when}", cold[i], rounds[0][0][i], rounds[0][2][i], peer, rounds[0][1][i], "MB"


def table():
    compileall.compile_dir(Path(__file__).parents[1] / "minifw", quiet=1)  # as pip does for every package
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_models, folder)
        rows = [row for name in ("ResNet-18", "ResNet-50", "MiniLM") for row in starting(folder, name)]
        rows += streaming(folder, "MiniLM", f"{TEXTS:,} texts of 4 to 256 tokens through MiniLM", "onnxruntime")
        rows += streaming(
            folder, "ResNet-18", f"{IMAGES} images of 125 to 324 pixels a side through ResNet-18", "PyTorch"
        )
    lines = ["| | Empty cache | Kernels cached | Plans too | Beside it |", "|---|---|---|---|---|"]
    for title, *ours, peer, theirs, unit in rows:
        cells = ["" if x is None else f"{x:.{2 if unit == 's' else 0}f} {unit}".strip() for x in (*ours, theirs)]
        lines.append(f"| {title} | {' | '.join(cells[:3])} | {f'{peer} {cells[3]}'.strip()} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
