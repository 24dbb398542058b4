"""A GPU beside PyTorch with cuDNN's benchmark mode, channels-last, in float32 without TF32. Batches stay on the GPU."""

import copy

import torch
from models import MODELS, build
from timing import check_close, race
from torch import nn
from training import RATE, Case, training_net

from minifw import core, workspace
from minifw.backends.registry import backend_for
from minifw.proto.devices import device_of, device_option

GPU, DEVICE = device_option("cuda"), "cuda"
BATCH, REPEATS = 32, 10

DEPTHWISE = [(96, 56, 7), (384, 14, 7), (128, 32, 13), (128, 32, 31)]
"""Channels, side and kernel."""
DENSE = [(64, 56, 3), (256, 14, 3), (512, 28, 1)]
FC = [(512, 4096), (4096, 1024)]
"""Rows and width."""
STEPS = [Case("LeNet", (BATCH, 1, 28, 28)), Case("MobileNetV2", (BATCH, 3, 224, 224))]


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
    return {name: time / REPEATS for name, time in race(contenders, seconds=0.1, rounds=3, prepare=wait).items()}


def channels_last(x):
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).detach().cpu().numpy()


def layer(module, shape, kind, **arguments):
    """The forward pass and all gradients of one layer."""
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    module = module.to(DEVICE, memory_format=torch.channels_last)
    x = torch.randn(shape, device=DEVICE).contiguous(memory_format=layout).requires_grad_()
    dy, inputs = torch.randn_like(x), dict(zip("XWb", [x, *module.parameters()], strict=False))

    def on_pytorch():
        return torch.autograd.grad(module(x), [*inputs.values()], dy)

    ws, net = workspace.Workspace(), core.Net("layer")
    gradients = net.AddGradientOperators({getattr(net, kind)([*inputs], "Y", **arguments): "dY"})
    net.Proto().external_output.extend(["Y", *(str(gradients[name]) for name in inputs)])
    net.RunAllOnGPU()
    for name, array in (inputs | {"dY": dy}).items():
        ws.feed(name, channels_last(array), GPU)
    (running := ws.create_net(net)).run()
    for name, expected in zip(net.Proto().external_output, [module(x), *on_pytorch()], strict=True):
        check_close(f"{kind} {shape}: {name}", ws.fetch(name), channels_last(expected), 1e-3)
    return seconds({"minifw": running.run, "PyTorch": on_pytorch})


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


def training_step(case):
    model = build(MODELS[case.model]).train()
    host, net = training_net(model, case)
    ws = workspace.Workspace()
    for name in host.names():
        ws.feed(name, host.fetch(name), None if name == "step" else GPU)
    net.RunAllOnGPU()
    x, label = (torch.from_numpy(array).to(DEVICE) for array in case.batch())
    x = x.contiguous(memory_format=torch.channels_last)

    def on_pytorch():
        own = copy.deepcopy(model).to(DEVICE, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(own.parameters(), RATE, momentum=0.9, fused=True)

        def step():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(own(x), label)).backward()
            optimizer.step()
            return loss.detach()

        return step

    eager, captured = on_pytorch(), on_pytorch()
    (running := ws.create_net(net)).run()
    check_close(case, ws.fetch("loss"), eager().item(), 1e-3)
    wait()
    return seconds({"minifw": running.run, "PyTorch": eager, "graph": graphed(captured)})


def rows():
    """Each row's title, target and times."""
    for c, side, k in DEPTHWISE:
        yield f"Depthwise {k}x{k}, {c}x{side}x{side}", 2, convolution(c, side, k, c)
    for c, side, k in DENSE:
        yield f"Dense {k}x{k}, {c}x{side}x{side}", 0.9, convolution(c, side, k, 1)
    for count, width in FC:
        yield f"FC, {count}x{width}", 0.9, layer(nn.Linear(width, width), (count, width), "FC")
    for case in STEPS:
        yield f"{case.model} step", 2, training_step(case)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"| {torch.cuda.get_device_name()} | minifw (ms) | PyTorch (ms) | Its CUDA graph (ms) | Speedup | Target |")
    print("|---" * 6 + "|")
    for title, target, times in rows():
        cells = [f"{times[name] * 1e3:.3g}" if name in times else "" for name in ("minifw", "PyTorch", "graph")]
        ratio = times["PyTorch"] / times["minifw"]
        print(
            f"| {title} | {' | '.join(cells)} | {ratio:.2f}x | {target}x{', missed' * (ratio < target)} |", flush=True
        )
