"""Generating text with a key cache, which meets a new size at every token. Each run is a new process.

The models are fetched from the Hugging Face hub, and exported with a past and a present for each layer.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from processes import in_new_process

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = 20
TOKENS = 200
ROUNDS = 3
HEAD = 64


def write_model(name, path):
    """Returns the heads of its cache."""
    import warnings

    import torch
    import transformers

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            logits = self.model(ids, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    module = Decoder().eval()
    config = module.model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    past = {f"past{i}": torch.ones(2, heads, 5, HEAD) for i in range(2 * config.num_hidden_layers)}
    texts = {
        name: torch.ones(2, length, dtype=torch.long) for name, length in [("ids", 3), ("mask", 8), ("positions", 3)]
    }
    free = {name: [0, 1] for name in texts} | {name: [0, 2] for name in past}
    with warnings.catch_warnings(action="ignore"):
        arguments = *texts.values(), list(past.values())
        torch.onnx.export(module, arguments, path, dynamo=False, input_names=[*texts, *past], dynamic_axes=free)
    return heads


def generate(runtime, path, heads):
    """The mean seconds for a token after the prompt, and the tokens."""
    import numpy as np
    import onnxruntime

    import minifw

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3
    session = {"minifw": minifw, "onnxruntime": onnxruntime}[runtime].InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    past = [np.zeros((1, heads, 0, HEAD), "f")] * (len(names) - 3)
    tokens = list(range(1000, 1000 + PROMPT))
    seconds = []
    for _ in range(1 + TOKENS):
        seen = past[0].shape[2]
        texts = [np.array([row]) for row in (tokens[seen:], [1] * len(tokens), range(seen, len(tokens)))]
        start = time.perf_counter()
        logits, *past = session.run(None, dict(zip(names, texts + past, strict=True)))
        seconds.append(time.perf_counter() - start)
        tokens.append(int(logits[0, -1].argmax()))
    return statistics.mean(seconds[1:]), tokens


def row(name, folder):
    path = f"{folder}/model.onnx"
    heads = in_new_process(write_model, name, path)

    def fresh(runtime):
        return in_new_process(generate, runtime, path, heads, MINIFW_CACHE=folder)

    _, tokens = fresh("minifw")
    rounds = []
    for _ in range(ROUNDS):
        for plan in Path(folder).glob("plans/plan-*"):
            plan.unlink()
        rounds.append((fresh("minifw"), fresh("onnxruntime"), fresh("minifw")))
    assert all(found == tokens for runs in rounds for _, found in runs), f"{name}: the texts differ"
    new, theirs, warm = (statistics.median(run[0] for run in runs) * 1e3 for runs in zip(*rounds, strict=True))
    return f"| `{name}` | {new:.1f} | {warm:.1f} | {theirs:.1f} | {theirs / new:.2f}x | {theirs / warm:.2f}x |"


def table():
    lines = ["| A token of | New lengths (ms) | Known lengths (ms) | onnxruntime (ms) | Speedup if new | If known |"]
    lines.append("|---" * 6 + "|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(row(name, folder))
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
