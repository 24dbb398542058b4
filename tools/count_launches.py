"""Count the launches of the GPU benchmark's training steps. It plans them for the stand-in, so it needs no GPU."""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

from gpu import BATCH, STEPS, step_on_gpu  # noqa: E402
from helpers.gpu import cudnn_stand_in, cupy_stand_in  # noqa: E402
from models import MODELS, build  # noqa: E402
from training import Case  # noqa: E402

from minifw.backends.cuda import executable  # noqa: E402
from minifw.backends.cuda.threads import Threads  # noqa: E402
from minifw.workspace.explaining import explain  # noqa: E402

if __name__ == "__main__":
    sys.modules.update(cupy=cupy_stand_in, cudnn=cudnn_stand_in)
    for model, image, _ in STEPS:
        with mock.patch.object(executable, "Graphs", wraps=executable.Graphs) as graphs:
            ws, running = step_on_gpu(build(MODELS[model]).train(), Case(model, (BATCH, *image)))
            explain(ws, running.name)
        calls = [call for made in graphs.call_args_list for piece in made.args[1] for call in piece.calls]
        is_own = Counter(isinstance(call, Threads) for call in calls)
        print(f"{model}: {len(calls)} launches, of which {is_own[False]} are calls of cuBLAS or cuDNN")
