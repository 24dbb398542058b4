"""The zoo's ONNX files through `minifw.load`, beside OpenVINO and onnxruntime. Arguments are parts of their names."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import zoo
from peers import on_onnxruntime, on_openvino
from timing import check_close, race, table

import minifw
from minifw.system.threads import get_num_threads

GROUPS = {"Attention": zoo.ATTENTION, "Convnet": zoo.CONVNETS, "Recurrent": zoo.RECURRENT}


def measure(name, entry):
    with tempfile.TemporaryDirectory() as folder:
        zoo.export(entry, path := Path(folder, "model.onnx"))
        predictor = minifw.load(path)
        contenders = {
            "minifw": lambda x: predictor.run([x])[0],
            "OpenVINO": on_openvino(path, get_num_threads()),
            "onnxruntime": on_onnxruntime(path, get_num_threads()),
        }
        x = entry.example()
        for peer, run in contenders.items():
            check_close(f"{name} on {peer}", run(x), contenders["onnxruntime"](x))
        return race({peer: partial(run, x) for peer, run in contenders.items()})


def results(entries):
    return {name: measure(name, entry) for name, entry in entries.items()}


if __name__ == "__main__":
    for title, entries in GROUPS.items():
        wanted = {name: entry for name, entry in entries.items() if any(x in name for x in sys.argv[1:] or [""])}
        if wanted:
            print(table(title, results(wanted)), end="\n\n", flush=True)
