"""The time to import, the extras of a training loop, and memory. Each figure comes from a new process."""

import tempfile
import time

from processes import in_new_process, status


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def image(size=224, batch=1):
    import numpy as np

    return np.random.default_rng(0).standard_normal((batch, 3, size, size), "f")


def importing():
    return seconds(lambda: exec("from minifw import core, workspace"))


def one_operator():
    import timeit

    from minifw import core, workspace

    workspace.FeedBlob("x", [1.0, -2.0])
    op = core.CreateOperator("Relu", "x", "y")
    return min(timeit.repeat(lambda: workspace.RunOperatorOnce(op), number=2000)) / 2000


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
    import runtimes
    import training
    from models import MODELS, build
    from timing import race

    model, case = build(MODELS["ResNet-18"]), training.MAIN[1]
    x, label = case.batch()
    _, test_net = runtimes.nets(model.eval(), x)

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
            step(ws, test, len(x), "output")

    together, full, last, testing = prepared(True), *(prepared(False) for _ in range(3))
    contenders = {
        "epoch": lambda: epoch(*together),
        "full": lambda: step(full[0], full[1], len(x)),
        "last": lambda: step(last[0], last[1], 5),
        "test": lambda: step(testing[0], testing[2], len(x), "output"),
    }
    for run in [*contenders.values()] * 2:
        run()
    times = race(contenders, seconds=0.6, rounds=4)
    return times["epoch"], 5 * times["full"] + times["last"] + 2 * times["test"]


def built_with_brew():
    """Seconds for a LeNet step that `brew` and `optimizer` built, and for the same from `from_torch`."""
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
    contenders = {"brew": step, "direct": training.on_minifw(build(MODELS["LeNet"]), case)}
    for run in [*contenders.values()] * 3:
        run()
    return list(race(contenders).values())


def imported_from_onnx(name):
    """Seconds for one image through a net that was imported from ONNX, and through the same from `from_torch`."""
    import onnx
    import runtimes
    from models import MODELS, build
    from timing import check_close, race

    from minifw import workspace
    from minifw.io.onnx import from_onnx

    model, x = build(MODELS[name]).eval(), image()
    predictor = workspace.Predictor(*from_onnx(onnx.load_from_string(runtimes.exported(model, x))))
    direct = runtimes.on_minifw(model, x)
    check_close(name, predictor.run([x])[0], direct(x))
    return list(race({"imported": lambda: predictor.run([x]), "direct": lambda: direct(x)}).values())


def table():
    with tempfile.TemporaryDirectory() as folder:

        def fresh(function, *arguments):
            return in_new_process(function, *arguments, MINIFW_CACHE=folder)

        ours, *theirs = (
            fresh(training_memory, mode, "ResNet-18", 32, 224, 10)[0] for mode in ("minifw", "eager", "channels-last")
        )
        _, early, late = fresh(training_memory, "minifw", "LeNet", 64, 28, 3000)
        (epoch, parts), (with_brew, direct) = fresh(loop_extras), fresh(built_with_brew)
        rows = [
            ("`from minifw import core, workspace`", f"{min(fresh(importing) for _ in range(5)):.2f} s", ""),
            ("`RunOperatorOnce` on a tiny input, repeated", f"{fresh(one_operator) * 1e6:.1f} us", ""),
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
                f"From PyTorch {direct * 1e3:.2f} ms",
            ),
        ]
        for name in ("ResNet-18", "MobileNetV2"):
            imported, direct = fresh(imported_from_onnx, name)
            rows.append(
                (f"{name} imported from ONNX", f"{imported * 1e3:.2f} ms", f"From PyTorch {direct * 1e3:.2f} ms")
            )
    return "\n".join(["| | minifw | Beside it |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)])


if __name__ == "__main__":
    print(table())
