"""Start-up time, changing shapes, the extras of a training loop, and memory. Each figure comes from a new process."""

import os
import tempfile
import time
from pathlib import Path

from processes import in_new_process, status


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def image(size=224, batch=1):
    import numpy as np

    return np.random.default_rng(0).standard_normal((batch, 3, size, size), "f")


def write_models(folder):
    import runtimes
    from models import MODELS, build

    model = build(MODELS["ResNet-50"]).eval()
    Path(folder, "model.onnx").write_bytes(runtimes.exported(model, image()))
    for name, net in zip(("init", "predict"), runtimes.nets(model), strict=True):
        Path(folder, f"{name}.pb").write_bytes(net.SerializeToString())


def importing():
    return seconds(lambda: exec("from minifw import core, workspace"))


def one_operator():
    import timeit

    from minifw import core, workspace

    workspace.FeedBlob("x", [1.0, -2.0])
    op = core.CreateOperator("Relu", "x", "y")
    return min(timeit.repeat(lambda: workspace.RunOperatorOnce(op), number=2000)) / 2000


def serving(folder, runtime, cache=None):
    """Seconds from before the import to ResNet-50's first result, and the peak memory after ten."""
    start = time.perf_counter()
    if runtime == "minifw":
        from minifw import workspace

        predictor = workspace.Predictor(Path(folder, "init.pb"), Path(folder, "predict.pb"))
        run = lambda x: predictor.run([x])  # noqa: E731
    else:
        from peers import on_openvino

        run = on_openvino(Path(folder, "model.onnx"), len(os.sched_getaffinity(0)), cache=cache)
    run(x := image())
    first = time.perf_counter() - start
    for _ in range(10):
        run(x)
    return first, status("VmHWM")


def many_sizes(runtime):
    """Seconds for 200 sizes through one ResNet-18, and the memory after the first 100 and after all."""
    import numpy as np
    import runtimes
    from models import MODELS, build

    model, total, memory = build(MODELS["ResNet-18"]).eval(), 0, []
    run = runtimes.on_minifw(model) if runtime == "minifw" else runtimes.on_pytorch(model)
    for sizes in np.random.default_rng(0).permutation(np.arange(125, 325)).reshape(2, -1):
        total += sum(seconds(lambda x=image(size): run(x)) for size in sizes)  # noqa: B008
        memory.append(status("VmRSS"))
    return total, *memory


def training_memory(runtime, name, batch, size, steps):
    """The peak beyond what PyTorch and the model take, and the memory after a tenth of the steps and after all."""
    import training
    from models import MODELS, build

    case, model = training.Case(name, (batch, 1 if name == "LeNet" else 3, size, size)), build(MODELS[name]).train()
    before, memory = status("VmRSS"), []
    step = training.on_minifw(model, case) if runtime == "minifw" else training.on_pytorch(model, case, runtime)
    for count in (steps // 10, steps - steps // 10):
        for _ in range(count):
            step()
        memory.append(status("VmRSS"))
    return status("VmHWM") - before, *memory


def loop_extras():
    """Seconds for an epoch with all of a training loop's extras, and the sum of its parts when each runs alone."""
    import training
    from models import MODELS, build
    from timing import race
    from translate import translate

    model, case = build(MODELS["ResNet-18"]), training.MAIN[1]
    (x, label), (test_net, scores, _) = case.batch(), translate(model, is_test=True)

    def prepared(accuracy):
        ws, net = training.training_net(model, case)
        if accuracy:
            net.Accuracy(["probabilities", "label"], "accuracy")
        return ws, ws.create_net(net), ws.create_net(test_net)

    def step(ws, net, batch, *fetched):
        ws.feed("data", x[:batch])
        ws.feed("label", label[:batch])
        net.run()
        return [ws.fetch(name) for name in fetched]

    def epoch(ws, train, test):
        for batch in (*[len(x)] * 5, 5):
            step(ws, train, batch, "loss", "accuracy")
        for _ in range(2):
            step(ws, test, len(x), scores)

    together, full, last, testing = prepared(True), *(prepared(False) for _ in range(3))
    contenders = {
        "epoch": lambda: epoch(*together),
        "full": lambda: step(full[0], full[1], len(x)),
        "last": lambda: step(last[0], last[1], 5),
        "test": lambda: step(testing[0], testing[2], len(x), scores),
    }
    for run in [*contenders.values()] * 2:
        run()
    times = race(contenders, seconds=0.6, rounds=4)
    return times["epoch"], 5 * times["full"] + times["last"] + 2 * times["test"]


def built_with_brew():
    """Seconds for a LeNet step that `brew` and `optimizer` built, and for the same written by hand."""
    import training
    from models import MODELS, build
    from timing import race

    from minifw import brew, model_helper, optimizer, workspace

    case, model = training.MAIN[0], model_helper.ModelHelper("lenet")
    (x, label), y = case.batch(), "data"
    for i, (channels, filters) in enumerate([(1, 20), (20, 50)]):
        y = brew.relu(model, brew.conv(model, y, f"conv{i}", channels, filters, 5, pad=2), f"conv{i}")
        y = brew.max_pool(model, y, f"pool{i}", kernel=2, stride=2)
    y = brew.fc(model, brew.relu(model, brew.fc(model, y, "hidden", 2450, 500), "hidden"), "scores", 500, 10)
    model.AddGradientOperators([model.SoftmaxWithLoss([y, "label"], ["probabilities", "loss"])[1]])
    optimizer.build_sgd(model, training.RATE, momentum=0.9, nesterov=False)
    workspace.RunNetOnce(model.param_init_net)

    def step():
        workspace.FeedBlob("data", x)
        workspace.FeedBlob("label", label)
        workspace.RunNet(model.net)
        return workspace.FetchBlob("loss")

    workspace.FeedBlob("data", x)
    workspace.FeedBlob("label", label)
    workspace.CreateNet(model.net)
    contenders = {"brew": step, "by hand": training.on_minifw(build(MODELS["LeNet"]), case)}
    for run in [*contenders.values()] * 3:
        run()
    return list(race(contenders).values())


def imported_from_onnx(name):
    """Seconds for one image through a net that was imported from ONNX, and through the same built by hand."""
    import onnx
    import runtimes
    from models import MODELS, build
    from timing import check_close, race

    from minifw import workspace
    from minifw.io.onnx import from_onnx

    model, x = build(MODELS[name]).eval(), image()
    predictor = workspace.Predictor(*from_onnx(onnx.load_from_string(runtimes.exported(model, x))))
    by_hand = runtimes.on_minifw(model)
    check_close(name, predictor.run([x])[0], by_hand(x))
    return list(race({"imported": lambda: predictor.run([x]), "by hand": lambda: by_hand(x)}).values())


def table():
    with tempfile.TemporaryDirectory() as folder:

        def fresh(function, *arguments, cache="kernels"):
            return in_new_process(function, *arguments, MINIFW_CACHE=f"{folder}/{cache}")

        fresh(write_models, folder)
        (cold, _), (warm, peak), peer = (
            fresh(serving, folder, runtime) for runtime in ("minifw", "minifw", "OpenVINO")
        )
        _, cached_peer = (fresh(serving, folder, "OpenVINO", f"{folder}/compiled") for _ in range(2))
        sizes, again, torch_sizes = (
            fresh(many_sizes, runtime, cache="sizes") for runtime in ("minifw", "minifw", "PyTorch")
        )
        ours, *theirs = (
            fresh(training_memory, mode, "ResNet-18", 32, 224, 10)[0] for mode in ("minifw", "eager", "channels-last")
        )
        _, early, late = fresh(training_memory, "minifw", "LeNet", 64, 28, 3000)
        (epoch, parts), (with_brew, by_hand) = fresh(loop_extras), fresh(built_with_brew)
        rows = [
            ("`from minifw import core, workspace`", f"{min(fresh(importing) for _ in range(5)):.2f} s", ""),
            ("`RunOperatorOnce` on a tiny input, repeated", f"{fresh(one_operator) * 1e6:.1f} us", ""),
            (
                "ResNet-50, from the import to its first result",
                f"{cold:.2f} s; {warm:.2f} s with cached kernels",
                f"OpenVINO {peer[0]:.2f} s; {cached_peer[0]:.2f} s with its cache",
            ),
            (
                "ResNet-50, peak memory of the process",
                f"{peak:.0f} MB",
                f"OpenVINO {min(peer[1], cached_peer[1]):.0f} MB",
            ),
            (
                "200 image sizes through ResNet-18",
                f"{sizes[0]:.1f} s; {again[0]:.1f} s with cached kernels",
                f"PyTorch {torch_sizes[0]:.1f} s",
            ),
            (
                "Memory after 100 and after 200 of them",
                f"{again[1]:.0f} MB, {again[2]:.0f} MB",
                f"PyTorch {torch_sizes[1]:.0f} MB, {torch_sizes[2]:.0f} MB",
            ),
            ("Peak memory of training ResNet-18 on 32x3x224x224", f"{ours:.0f} MB", f"PyTorch {min(theirs):.0f} MB"),
            ("Memory after 300 and after 3,000 LeNet steps", f"{early:.0f} MB, {late:.0f} MB", ""),
            (
                "Six ResNet-18 steps that fetch loss and accuracy, the last smaller, and two test runs",
                f"{epoch * 1e3:.0f} ms",
                f"Its parts alone {parts * 1e3:.0f} ms",
            ),
            (
                "A LeNet step built with `brew` and `optimizer`",
                f"{with_brew * 1e3:.2f} ms",
                f"By hand {by_hand * 1e3:.2f} ms",
            ),
        ]
        for name in ("ResNet-18", "MobileNetV2"):
            imported, by_hand = fresh(imported_from_onnx, name)
            rows.append((f"{name} imported from ONNX", f"{imported * 1e3:.2f} ms", f"By hand {by_hand * 1e3:.2f} ms"))
    return "\n".join(["| | minifw | Beside it |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)])


if __name__ == "__main__":
    print(table())
