"""Trained models in int8 and bfloat16 beside the peers, and training in bfloat16. Arguments choose the tables."""

import sys
from functools import partial

import numpy as np
import trained
import training
from peers import on_onnxruntime, on_openvino
from timing import check_close, race, speedup, table

import minifw
from minifw.codegen import target
from minifw.system.threads import get_num_threads

TEXT = "MiniLM-L6, 128 tokens"
COMPARED_IMAGES = 16


def on_minifw(*model, precision=None):
    predictor = minifw.load(*model, precision=precision)
    return lambda x: predictor.run(x)[0]


def float_file(name):
    return trained.minilm("model") if name == TEXT else trained.in_float(name)


def examples(name):
    return [trained.tokens()] if name == TEXT else list(trained.photographs(COMPARED_IMAGES, seed=1)[:, None])


def results_of(run, inputs):
    return np.concatenate([run(x).copy() for x in inputs])


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def row(name, contenders, reference):
    """minifw must be nearer to the reference than twice what the precision costs that."""
    in_float = on_minifw(float_file(name))
    inputs = examples(name)
    exact, ours, theirs = (results_of(run, inputs) for run in (in_float, contenders["minifw"], reference))
    check_close(name, ours, theirs, 2 * error(theirs, exact))
    times = race({peer: partial(run, inputs[0]) for peer, run in (contenders | {"float32": in_float}).items()})
    cells = [f"{seconds * 1e3:.3g}" for seconds in times.values()]
    cells.insert(-1, f"{speedup({peer: times[peer] for peer in contenders}):.2f}x")
    return f"| {name} | {' | '.join(cells)} | {error(ours, exact):.2%} | {error(theirs, exact):.2%} |"


def _table(title, peers, rows):
    """The last peer is the reference."""
    times = [f"{peer} (ms)" for peer in ("minifw", *peers)]
    header = [title, *times, "Speedup", "float32 (ms)", "Error", f"{peers[-1]}'s"]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows])


def int8_row(name):
    path = trained.minilm("model_quantized") if name == TEXT else trained.by_onnxruntime(name)
    threads = get_num_threads()
    peers = {"OpenVINO": on_openvino(path, threads), "onnxruntime": on_onnxruntime(path, threads)}
    return row(name, {"minifw": on_minifw(path)} | peers, on_onnxruntime(path, threads, is_exact=True))


def bfloat16_row(name):
    peer = on_openvino(float_file(name), get_num_threads(), precision="bf16")
    return row(name, {"minifw": on_minifw(float_file(name), precision="bfloat16"), "OpenVINO": peer}, peer)


def int8_table():
    return _table("int8", ["OpenVINO", "onnxruntime"], map(int8_row, [*trained.CONVNETS, TEXT]))


def bfloat16_table():
    return _table("bfloat16", ["OpenVINO"], map(bfloat16_row, [*trained.CONVNETS, TEXT]))


def training_table():
    cases = [*training.MAIN, *training.OTHERS[::2], *training.SEQUENCES]
    return table("Step in bfloat16", training.results(cases, precision="bfloat16"))


TABLES = {"int8 models": int8_table}
if target.current().has_bfloat16:
    TABLES |= {"bfloat16 models": bfloat16_table, "bfloat16 training": training_table}

if __name__ == "__main__":
    for title, measure in TABLES.items():
        if any(word in title for word in sys.argv[1:] or [""]):
            print(measure(), end="\n\n", flush=True)
