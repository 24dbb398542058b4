"""A GPU beside PyTorch in its faster layout, with cuDNN's benchmark mode, in float32 without TF32. Data stays there."""

import copy

import torch
from models import MODELS, build
from timing import best_modes, check_close, race
from torch import nn
from training import RATE, Case, training_net

from minifw import core, workspace
from minifw.backends.cuda import cudnn
from minifw.backends.registry import backend_for
from minifw.proto.devices import device_of, device_option
from minifw.workspace.explaining import explain

GPU, DEVICE = device_option("cuda"), "cuda"
BATCH, REPEATS = 32, 10
LAYOUTS = torch.contiguous_format, torch.channels_last

DEPTHWISE = [(96, 56, 7), (384, 14, 7), (128, 32, 13), (128, 32, 31)]
"""Channels, side and kernel."""
DENSE = [(64, 56, 3), (256, 14, 3), (512, 28, 1)]
FC = [(512, 4096), (4096, 1024)]
"""Rows and width."""
STEPS = [("LeNet", (1, 28, 28), 2), ("MobileNetV2", (3, 224, 224), 2), ("ResNet-18", (3, 224, 224), 0.9)]
"""Model, image and target."""


def wait():
    backend_for(device_of(GPU)).synchronize()
    torch.cuda.synchronize()


def seconds(contenders):
    """Each function is run several times between waits, as a loop that does not fetch would run it."""

    def repeated(run):
        return lambda: ([run() for _ in range(REPEATS)], wait())

    contenders = {name: repeated(run) for name, run in contenders.items()}
    for run in [*contenders.values()] * 3:
        run()
    times = best_modes(race(contenders, seconds=0.05, rounds=3, prepare=wait))
    return {name: time / REPEATS for name, time in times.items()}


def algorithms(ws, running):
    """Those of its convolutions and products."""
    return sorted({stage.algorithm for stage in explain(ws, running.name)} & {"CUBLAS", "CUDNN", "DEPTHWISE", "DIRECT"})


def channels_last(x):
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).detach().cpu().numpy()


def layer(module, shape, kind, **arguments):
    """The forward pass and all gradients of one layer."""
    module = module.to(DEVICE)
    x = torch.randn(shape, device=DEVICE)
    dy, inputs = torch.randn_like(x), dict(zip("XWb", [x, *module.parameters()], strict=False))

    def on_pytorch(layout):
        own = copy.deepcopy(module).to(memory_format=layout)
        own_x, own_dy = (each.clone(memory_format=layout) for each in (x, dy))
        own_x.requires_grad_()
        return lambda: (y := own(own_x), *torch.autograd.grad(y, [own_x, *own.parameters()], own_dy))

    peers = {f"PyTorch: {layout}": on_pytorch(layout) for layout in LAYOUTS[: 2 if len(shape) == 4 else 1]}

    ws, net = workspace.Workspace(), core.Net("layer")
    gradients = net.AddGradientOperators({getattr(net, kind)([*inputs], "Y", **arguments): "dY"})
    net.Proto().external_output.extend(["Y", *(str(gradients[name]) for name in inputs)])
    net.RunAllOnGPU()
    for name, array in (inputs | {"dY": dy}).items():
        ws.feed(name, channels_last(array), GPU)
    (running := ws.create_net(net)).run()
    for name, expected in zip(net.Proto().external_output, on_pytorch(LAYOUTS[0])(), strict=True):
        check_close(f"{kind} {shape}: {name}", ws.fetch(name), channels_last(expected), 1e-3)
    return seconds({"minifw": running.run} | peers), algorithms(ws, running)


def convolution(channels, side, kernel, group):
    module = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=group, bias=False)
    arguments = {"kernel": kernel, "pad": kernel // 2, "group": group, "order": "NHWC", "exhaustive_search": group == 1}
    return layer(module, (BATCH, channels, side, side), "Conv", **arguments)


def graphed(step):
    """PyTorch's recipe: warm up on a side stream, then capture."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def step_on_gpu(model, case):
    """A workspace, and the created net that makes one step in it."""
    host, net = training_net(model, case)
    ws = workspace.Workspace()
    for name in host.names():
        ws.feed(name, host.fetch(name), None if name == "step" else GPU)
    net.RunAllOnGPU()
    return ws, ws.create_net(net)


def training_step(case):
    model = build(MODELS[case.model]).train()
    ws, running = step_on_gpu(model, case)
    x, label = (torch.from_numpy(array).to(DEVICE) for array in case.batch())

    def on_pytorch(layout):
        own = copy.deepcopy(model).to(DEVICE, memory_format=layout)
        own_x = x.contiguous(memory_format=layout)
        optimizer = torch.optim.SGD(own.parameters(), RATE, momentum=0.9, fused=True)

        def step():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(own(own_x), label)).backward()
            optimizer.step()
            return loss.detach()

        return step

    running.run()
    check_close(case, ws.fetch("loss"), on_pytorch(LAYOUTS[0])().item(), 1e-3)
    wait()
    contenders = {"minifw": running.run}
    for layout in LAYOUTS:
        contenders |= {f"PyTorch: {layout}": on_pytorch(layout), f"graph: {layout}": graphed(on_pytorch(layout))}
    return seconds(contenders), algorithms(ws, running)


def rows():
    """Each row's title, target, times and algorithms. The most telling come first."""
    for model, image, target in STEPS:
        yield f"{model} step", target, *training_step(Case(model, (BATCH, *image)))
    for c, side, k in DEPTHWISE:
        yield f"Depthwise {k}x{k}, {c}x{side}x{side}", 2, *convolution(c, side, k, c)
    for c, side, k in DENSE:
        yield f"Dense {k}x{k}, {c}x{side}x{side}", 0.9, *convolution(c, side, k, 1)
    for count, width in FC:
        yield f"FC, {count}x{width}", 0.9, *layer(nn.Linear(width, width), (count, width), "FC")


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, minifw with cuDNN {cudnn.version() or 'missing'}"
    )
    print("| Work | minifw (ms) | PyTorch (ms) | Its CUDA graph (ms) | Speedup | Target | Algorithms |")
    print("|---" * 7 + "|")
    lack = "" if cudnn.version() else " (without cuDNN)"
    for title, target, times, used in rows():
        cells = [f"{times[name] * 1e3:.3g}" if name in times else "" for name in ("minifw", "PyTorch", "graph")]
        ratio = times["PyTorch"] / times["minifw"]
        cells += [f"{ratio:.2f}x", f"{target}x{', missed' * (ratio < target)}", ", ".join(used) + lack]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
