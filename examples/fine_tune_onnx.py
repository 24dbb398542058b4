"""Fine-tune an ONNX classifier on new classes, and write it out as ONNX again. It needs minifw[onnx].

Give it a model that ends in a linear layer and takes three-channel images. Without one, it exports a small net first.
"""

import sys
from pathlib import Path

import numpy as np

from minifw import brew, mobile_exporter, model_helper, optimizer, workspace
from minifw.io.onnx import from_onnx, to_onnx

CLASSES, IMAGE = 2, (3, 32, 32)
rng = np.random.default_rng(0)


def small_model():
    model = model_helper.ModelHelper("small")
    x = brew.relu(model, brew.conv(model, "image", "conv", dim_in=3, dim_out=16, kernel=3), "relu")
    brew.fc(model, brew.average_pool(model, x, "features", global_pooling=True), "logits", dim_in=16, dim_out=10)
    model.param_init_net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    return to_onnx(*mobile_exporter.Export(workspace, model.net, model.params), {"image": ("batch", *IMAGE)})


def batch(size):
    """Noisy stripes, which run across for class 0 and down for class 1."""
    labels, stripes = rng.integers(CLASSES, size=size), np.indices(IMAGE)[1:] % 2
    return (stripes[labels] + rng.normal(size=(size, *IMAGE), scale=0.5)).astype(np.float32), labels


init_net, predict_net = from_onnx(sys.argv[1] if sys.argv[1:] else small_model())
workspace.ResetWorkspace()
workspace.RunNetOnce(init_net)

# Keep everything before the last FC, and put a new one in its place.
image, (*body, head) = predict_net.external_input[0], predict_net.op
model = model_helper.ModelHelper("tuned")
model.net.AddExternalInput(image)
model.net.extend_ops(body)
for op in body:
    if op.type in ("Conv", "FC"):
        for name in op.input[1:]:
            model.AddParameter(name)
scores = brew.fc(model, head.input[0], "scores", workspace.FetchBlob(head.input[1]).shape[1], CLASSES)
inference_net = model.net.Clone("inference")

_, loss = model.net.SoftmaxWithLoss([scores, "label"], ["probabilities", "loss"])
model.AddGradientOperators([loss])
optimizer.build_adam(model, base_learning_rate=0.003)
model.param_init_net.set_rand_seed(2)
workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net, input_blobs=["label"])
for step in range(100):
    for name, array in zip([image, "label"], batch(16), strict=True):
        workspace.FeedBlob(name, array)
    workspace.RunNet(model.net)
    if step % 25 == 0:
        print(f"step {step}: loss {workspace.FetchBlob(loss):.3f}")

nets = mobile_exporter.Export(workspace, inference_net, model.params, inputs=[image])
Path("tuned.onnx").write_bytes(to_onnx(*nets, {image: ("batch", *IMAGE)}).SerializeToString())
images, labels = batch(200)
[scores] = workspace.Predictor(*from_onnx("tuned.onnx")).run([images])
print(f"accuracy of tuned.onnx: {(scores.argmax(axis=1) == labels).mean():.0%}")
