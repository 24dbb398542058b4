"""Measure everything in docs/performance.md, and rewrite its tables and its chart.

Arguments choose among the parts: models, attention, inference, training, torch, precision, layers, operators, guard,
embedding, bags, recurrent, fetching, sizes, decoding, interfaces, resources, chart.
"""

import re
import sys
from pathlib import Path

import attention
import decoding
import embedding
import fetching
import guard
import inference
import interfaces
import layers
import operators
import recurrent
import resources
import sizes
import torch_compile
import training
from timing import table

from minifw.codegen import target
from minifw.system.threads import get_num_threads

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGES = DOCS / "performance.md", DOCS / "performance-tables.md", DOCS / "precision.md", DOCS / "pytorch.md"
COLOURS = {"minifw": "#1f6feb", "OpenVINO": "#7d8590", "onnxruntime": "#afb8c1", "PyTorch": "#e8a87c"}


def between(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def put(name, text):
    text += f"\n\nMeasured on {get_num_threads()} {target.current().cpu.replace('znver', 'Zen ')} cores."
    print(text, end="\n\n", flush=True)
    for page in PAGES:
        page.write_text(between(name).sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))


def rows(name):
    """A table of the page as {row: {contender: milliseconds}}."""
    text = between(name).search(PAGES[0].read_text())[0]
    lines = [line for line in text.splitlines() if line.startswith("|") and "Geometric" not in line]
    header, _, *body = (line.strip("| ").split(" | ") for line in lines)
    return {
        row[0]: {peer.removesuffix(" (ms)"): float(ms) for peer, ms in zip(header[1:-1], row[1:-1], strict=True)}
        for row in body
    }


def chart():
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.hashsalt": "minifw", "svg.fonttype": "none", "font.size": 10}
    panels = {
        "Attention and recurrent models": rows("attention models") | rows("recurrent models"),
        "Classic nets": rows("batch 1"),
        "Convnets": rows("convnet models"),
        "Training step": rows("training") | rows("sequence training"),
    }
    figure, axes = pyplot.subplots(2, 2, figsize=(12, 6.4), sharey=True, width_ratios=[9, 5], layout="constrained")
    for ax, (title, results) in zip(axes.flat, panels.items(), strict=True):
        for i, times in enumerate(results.values()):
            best = min(ms for peer, ms in times.items() if peer != "minifw")
            for j, (peer, ms) in enumerate(times.items()):
                width = 0.8 / len(times)
                bars = ax.bar(
                    i - 0.4 + (j + 0.5) * width, best / ms, width, color=COLOURS[peer], label=peer if i == 0 else None
                )
                if peer == "minifw":
                    ax.bar_label(bars, fmt="{:.1f}x")
        ax.set_xticks(range(len(results)), [name.partition(",")[0] for name in results], rotation=20, ha="right")
        ax.set_title(title)
        ax.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Speed, with the fastest peer as 1")
    figure.legend(*axes[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


def measure_models():
    import real_models  # the other parts do without torchvision

    for title, entries in real_models.GROUPS.items():
        put(f"{title.lower()} models", table(title, real_models.results(entries)))


def measure_inference():
    put("batch 1", table("Batch 1", inference.results(1)))
    put("batch 8", table("Batch 8", inference.results(8)))
    put("vgg", table("Batch 8", inference.results(8, ["VGG"]), mean=False))


def measure_training():
    put("training", table("Step", training.results(training.MAIN)))
    put("more training", table("Step", training.results(training.OTHERS)))
    put("sequence training", table("Step", training.results(training.SEQUENCES), mean=False))


def measure_torch():
    for name, measure in torch_compile.TABLES.items():
        put(name, measure())


def measure_precision():
    import precision

    for name, measure in precision.TABLES.items():
        put(name, measure())


def measure_layers():
    for name, text in zip(("passes", "int8", "layers"), layers.tables(), strict=True):
        put(name, text)


PARTS = {
    "models": measure_models,
    "attention": lambda: put("attention memory", attention.table()),
    "inference": measure_inference,
    "training": measure_training,
    "torch": measure_torch,
    "precision": measure_precision,
    "layers": measure_layers,
    "operators": lambda: put("operators", "\n".join(operators.report())),
    "guard": lambda: put("guard", guard.table()),
    "embedding": lambda: put("embedding", embedding.table()),
    "bags": lambda: put("bags", embedding.bag_table()),
    "recurrent": lambda: put("recurrent", recurrent.tables()),
    "fetching": lambda: put("fetching", fetching.table()),
    "sizes": lambda: put("sizes", sizes.table()),
    "decoding": lambda: put("decoding", decoding.table()),
    "interfaces": lambda: put("interfaces", interfaces.report()),
    "resources": lambda: put("resources", resources.table()),
    "chart": chart,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
