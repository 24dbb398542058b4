"""`torch.compile(model, backend="minifw")` beside PyTorch's own modes. Arguments choose among the tables."""

import copy
import statistics
import sys
import tempfile
import time
from functools import partial

import runtimes
import torch
import training
from models import MODELS, build
from processes import forget_peak, in_new_process, status
from timing import check_close, race, table
from torch.nn import functional

from minifw.system.threads import get_num_threads

STEPS = [*training.MAIN, training.OTHERS[0]]
BATCH = 8
LIBRARY_MODELS = {
    "timm": "resnet18 resnext50_32x4d regnety_008 mobilenetv2_100 mobilenetv3_large_100 efficientnet_b0 convnext_tiny "
    "densenet121 vit_small_patch16_224 swin_tiny_patch4_window7_224",
    "torchvision": "resnet50 resnext50_32x4d regnet_y_800mf mobilenet_v2 mobilenet_v3_large efficientnet_b0 "
    "convnext_tiny densenet121 vit_b_32 swin_t",
    "other": "U-Net BERT",
}


def steps():
    return table("Step", training.results(STEPS, ours=training.as_back_end))


def served(name, batch):
    torch.compiler.reset()
    torch.set_num_threads(get_num_threads())
    model = build(MODELS[name]).eval()
    x = torch.randn(batch, *((1, 28, 28) if name == "LeNet" else (3, 224, 224)))
    frozen = torch.compile(copy.deepcopy(model).to(memory_format=torch.channels_last))
    contenders = {
        "Fixed weights": partial(torch.compile(model, backend="minifw", options={"fixed_weights": True}), x),
        "By default": partial(torch.compile(model, backend="minifw"), x),
        "`Predictor`": partial(runtimes.on_minifw(model, x.numpy()), x.numpy()),
        "Inductor": partial(frozen, x.contiguous(memory_format=torch.channels_last)),
    }
    with torch.no_grad():
        for title, run in contenders.items():
            with torch._inductor.config.patch(freezing=title == "Inductor"):
                check_close(f"{name} on {title}", run(), model(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            return race(contenders)


def serving():
    results = {f"{case.model}, batch {batch}": served(case.model, batch) for case in STEPS for batch in (1, 8)}
    speedups = {row: times["Inductor"] / times["Fixed weights"] for row, times in results.items()}
    columns = [f"{title} (ms)" for title in next(iter(results.values()))]
    lines = [f"| Model | {' | '.join(columns)} | Speedup |", "|---" * 6 + "|"]
    for row, times in results.items():
        lines.append(f"| {row} | {' | '.join(f'{each * 1e3:.3g}' for each in times.values())} | {speedups[row]:.2f}x |")
    return "\n".join([*lines, f"| Geometric mean | | | | | **{statistics.geometric_mean(speedups.values()):.2f}x** |"])


def first_steps(number, mode):
    """The seconds of the first step, and of the first with a smaller batch."""
    case = STEPS[number]
    model = build(MODELS[case.model]).train()
    x, label = map(torch.from_numpy, case.batch())
    optimizer = torch.optim.SGD(model.parameters(), training.RATE, momentum=0.9, fused=True)
    times = [time.perf_counter()]
    compiled = torch.compile(model, backend=mode)
    for batch in (len(x), len(x) // 2 - 1):
        optimizer.zero_grad()
        functional.cross_entropy(compiled(x[:batch]), label[:batch]).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times[1] - times[0], times[2] - times[1]


def starting():
    header = "| Model | First step (s) | Inductor (s) | Share | A smaller batch (s) | Inductor (s) |"
    lines = [header, "|---" * 6 + "|"]
    for number, case in enumerate(STEPS):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"MINIFW_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
            ours, theirs = (in_new_process(first_steps, number, mode, **caches) for mode in ("minifw", "inductor"))
        share = ours[0] / theirs[0]
        lines.append(
            f"| {case.model} | {ours[0]:.1f} | {theirs[0]:.1f} | {share:.2f} | {ours[1]:.1f} | {theirs[1]:.1f} |"
        )
    return "\n".join(lines)


def library_model(source, name):
    """The model, a batch, and the function from its result to a loss."""
    images = torch.randn(BATCH, 3, 224, 224, generator=torch.manual_seed(0))
    classified = partial(functional.cross_entropy, target=torch.randint(10, [BATCH]))
    if source == "timm":
        import timm

        return timm.create_model(name, num_classes=10), images, classified
    if source == "torchvision":
        import torchvision

        return torchvision.models.get_model(name, num_classes=10), images, classified
    if name == "U-Net":
        return MODELS[name](), images, lambda y: y.square().mean()
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=10, **sizes))
    return model, torch.randint(30_000, [BATCH, 128]), lambda y: classified(y.logits)


def library_step(source, name, mode):
    model, x, loss_of = library_model(source, name)
    if mode == "channels-last" and x.ndim == 4:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    optimizer = torch.optim.SGD(model.parameters(), training.RATE, momentum=0.9, fused=True)
    if mode == "minifw":
        model = torch.compile(model, backend="minifw", fullgraph=True)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peak_memory(source, name, mode):
    """Over two steps, in MB beyond the imports, the model and the batch. For minifw that includes compiling."""
    step = library_step(source, name, mode)
    forget_peak()
    before = status("VmRSS")
    for _ in range(2):
        step()
    return status("VmHWM") - before


def library_row(source, name):
    torch.compiler.reset()
    modes = ("minifw", "eager", "channels-last")
    contenders = {mode: library_step(source, name, mode) for mode in modes}
    losses = []
    for mode in modes[:2]:
        torch.manual_seed(1)
        losses.append([contenders[mode]() for _ in range(2)])
    check_close(name, losses[0][0], losses[1][0])
    check_close(name, *losses, 0.02)
    ours, *theirs = race(contenders, seconds=0.3, rounds=2).values()
    peak, *their_peaks = (in_new_process(peak_memory, source, name, mode) for mode in modes)
    title = name if source == "other" else f"{source} {name}"
    times = f"{ours * 1e3:.0f} | {theirs[0] / ours:.2f}x | {min(theirs) / ours:.2f}x"
    return f"| {title} | {times} | {peak:.0f} | {min(their_peaks):.0f} |"


def libraries():
    header = "| Model | Step (ms) | Beside eager | Beside the faster layout | Peak (MB) | PyTorch's least (MB) |"
    rows = (library_row(source, name) for source, names in LIBRARY_MODELS.items() for name in names.split())
    return "\n".join([header, "|---" * 6 + "|", *rows])


TABLES = {"torch steps": steps, "torch serving": serving, "torch starting": starting, "torch libraries": libraries}

if __name__ == "__main__":
    for name in sys.argv[1:] or [title.removeprefix("torch ") for title in TABLES]:
        print(TABLES[f"torch {name}"](), end="\n\n", flush=True)
