"""Fine-tune a trained image classifier on a sample of Fashion-MNIST, and write it out as ONNX again.

python fine_tune_onnx.py                   a small stand-in, which needs nothing else
python fine_tune_onnx.py resnet18.a1_in1k  a model of timm's; it needs torch, timm and onnxscript
python fine_tune_onnx.py model.onnx        your own export, with a free batch, for images of IMAGE's shape
"""

import sys
from importlib.resources import files

import numpy as np
import onnx

import minifw
from minifw import brew, mobile_exporter, model_helper, optimizer, workspace
from minifw.io.fine_tuning import trainable
from minifw.io.idx import read_images
from minifw.io.onnx import to_onnx

IMAGE, CLASSES = (3, 56, 56), 10
EPOCHS, BATCH, LEARNING_RATE = 3, 32, 0.02


def exported_by_pytorch(name):
    """By default both of PyTorch's exporters fold batch norm into the convolutions, and such a net trains badly."""
    import timm
    import torch

    model = timm.create_model(name, pretrained=True).train()  # an export in eval mode would have no dropout
    example = (torch.zeros(2, *IMAGE),)
    torch.onnx.export(model, example, "trained.onnx", dynamic_shapes=[{0: "batch"}], optimize=False)
    return "trained.onnx"


def stand_in():
    model, x, width = model_helper.ModelHelper("small"), "image", IMAGE[0]
    for i, filters in enumerate([16, 32, 64]):
        x = brew.conv(model, x, f"conv{i}", width, filters, kernel=3, stride=2, pad=1, no_bias=True)
        x = brew.relu(model, brew.spatial_bn(model, x, f"bn{i}", filters, is_test=True), f"relu{i}")
        width = filters
    brew.fc(model, x, "logits", dim_in=width * 7 * 7, dim_out=1000)
    model.param_init_net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    return to_onnx(*mobile_exporter.Export(workspace, model.net, model.params), {"image": ("batch", *IMAGE)})


def data(part):
    """The grey images at twice their size, in three channels, from -1 to 1."""
    sample = read_images(files("minifw.cli") / "fashion_mnist", part)
    images = sample.images[:, None].repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    return images.astype(np.float32) / 127.5 - 1, sample.labels.astype(np.int32)


source = sys.argv[1] if sys.argv[1:] else stand_in()
if isinstance(source, str) and not source.endswith(".onnx"):
    source = exported_by_pytorch(source)

images, labels = data("train")
batches = len(labels) // BATCH
model = trainable(source, classes=CLASSES)  # frozen=["conv1.*", "layer1.*"] would leave those layers as they are
_, loss = model.SoftmaxWithLoss([model.scores, "label"], ["probabilities", "loss"])
model.AddGradientOperators([loss])
optimizer.build_sgd(model, LEARNING_RATE, momentum=0.9, policy="poly", power=1.0, max_iter=EPOCHS * batches)
model.param_init_net.set_rand_seed(2)
workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net, input_blobs=[*model.inputs, "label"])

rng = np.random.default_rng(0)
for epoch in range(EPOCHS):
    losses = []
    for chosen in rng.permutation(len(labels))[: batches * BATCH].reshape(batches, BATCH):
        workspace.FeedBlob(model.inputs[0], images[chosen])
        workspace.FeedBlob("label", labels[chosen])
        workspace.RunNet(model.net)
        losses.append(workspace.FetchBlob(loss))
    print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}")

onnx.save(model.to_onnx(), "tuned.onnx")
images, labels = data("t10k")
[scores] = minifw.load("tuned.onnx").run([images])
print(f"accuracy of tuned.onnx: {(scores.argmax(axis=1) == labels).mean():.0%}")
