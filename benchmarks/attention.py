"""The peak memory of causal attention and its gradients as a text grows, each length in a process of its own."""

import numpy as np
from processes import forget_peak, in_new_process, status

from minifw import core, workspace

HEADS, SIZE = 4, 64
LENGTHS = (1024, 4096, 16384)


def peak(length, training):
    """In MB, beyond the inputs."""
    net = core.Net("attention")
    results = [net.Attention(["q", "k", "v"], "y", is_causal=True)]
    if training:
        gradients = net.AddGradientOperators({results[0]: "dy"})
        results += [gradients[name] for name in "qkv"]
    net.AddExternalOutput(*results)

    def feed(rows):
        for name in ("q", "k", "v", "dy"):
            workspace.FeedBlob(name, np.random.default_rng(0).standard_normal((1, HEADS, rows, SIZE), "f"))

    feed(min(LENGTHS) // 2)
    workspace.CreateNet(net)
    workspace.RunNet(net)  # so that the compiler's own memory is not counted
    feed(length)
    forget_peak()
    before = status("VmRSS")
    workspace.RunNet(net)
    return status("VmHWM") - before


def table():
    lines = ["| Tokens | Forward (MB) | With gradients (MB) | All scores would be (MB) |", "|---|---|---|---|"]
    for length in LENGTHS:
        peaks = [in_new_process(peak, length, training) for training in (False, True)]
        lines.append(f"| {length:,} | {peaks[0]:.0f} | {peaks[1]:.0f} | {HEADS * length**2 * 4 >> 20:,} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
