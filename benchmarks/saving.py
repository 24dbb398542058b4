"""Seconds to save and load 100 MB of float32 weights in each format: python benchmarks/saving.py"""

import tempfile
import time
from pathlib import Path

import numpy as np

from minifw import core, mobile_exporter, predictor_exporter, workspace
from minifw.proto.files import atomic_write

LAYERS, WIDTH = 6, 2048


def main(folder):
    net, x, generator = core.Net("mlp"), "x", np.random.default_rng(0)
    for i in range(LAYERS):
        workspace.FeedBlob(f"w{i}", generator.random((WIDTH, WIDTH), "f4"))
        workspace.FeedBlob(f"b{i}", generator.random(WIDTH, "f4"))
        x = net.FC([x, f"w{i}", f"b{i}"], f"y{i}")
    weights, paths, db = workspace.Blobs(), [folder / "init_net.pb", folder / "predict_net.pb"], str(folder / "db")

    def export():
        for path, message in zip(paths, mobile_exporter.Export(workspace, net, weights), strict=True):
            with atomic_write(path) as file:
                file.write(message.SerializeToString())

    meta = predictor_exporter.PredictorExportMeta(net, weights, ["x"], [x])
    formats = {
        "Save and Load": (
            lambda: workspace.RunOperatorOnce(core.CreateOperator("Save", weights, [], db=db)),
            lambda: workspace.RunOperatorOnce(core.CreateOperator("Load", [], weights, db=db)),
        ),
        "a pair of nets": (export, lambda: workspace.Predictor(*paths)),
        "a predictor minidb": (
            lambda: predictor_exporter.save_to_db("minidb", db, meta),
            lambda: predictor_exporter.prepare_prediction_net(db, "minidb"),
        ),
    }
    print("| Format | Save | Load |\n|---|---|---|")
    for name, actions in formats.items():
        seconds = []
        for action in actions:
            start = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - start)
        print(f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
