"""Fine-tuning timm's trained ResNet-18 on the sample of Fashion-MNIST, in PyTorch and from each of its ONNX exports.

Every run has the same new head, batches and updates. PyTorch's newer exporter needs the onnxscript package.
"""

import argparse
import copy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from models import resnet
from safetensors.torch import load_file

import minifw
from minifw import optimizer, workspace
from minifw.cli.demo import SAMPLE
from minifw.io.fine_tuning import trainable
from minifw.io.idx import read_images

CLASSES, BATCH, RATE, MOMENTUM = 10, 32, 0.02, 0.9
OLDER = {"dynamo": False, "dynamic_axes": {"image": {0: "batch"}}}
NEWER = {"dynamo": True, "dynamic_shapes": [{0: "batch"}], "verbose": False}
EXPORTS = {
    "dynamo=False, do_constant_folding=False, training mode": (
        OLDER | {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    ),
    "dynamo=False, do_constant_folding=False": OLDER | {"do_constant_folding": False},
    "dynamo=True, optimize=False": NEWER | {"optimize": False},
    "dynamo=False, batch norm folded": OLDER,
}


def data(part):
    sample = read_images(SAMPLE, part)
    images = sample.images[:, None].repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    return images.astype(np.float32) / 127.5 - 1, sample.labels.astype(np.int64)


def in_pytorch(trained, head, batches, test_images):
    model = copy.deepcopy(trained).train()
    model.fc = copy.deepcopy(head)
    updates = torch.optim.SGD(model.parameters(), 1.0, MOMENTUM, nesterov=True)
    losses = []
    for step, (images, labels) in enumerate(batches, 1):
        # Caffe2's momentum adds up steps, and PyTorch's gradients. They are the same if the rate scales the loss.
        loss = torch.nn.functional.cross_entropy(model(torch.from_numpy(images)), torch.from_numpy(labels))
        updates.zero_grad()
        (loss * RATE * (1 - step / len(batches))).backward()
        updates.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model.eval()(torch.from_numpy(test_images)).numpy()


def in_minifw(path, head, batches, test_images):
    workspace.ResetWorkspace()
    model = trainable(path, classes=CLASSES)
    model.AddGradientOperators([model.SoftmaxWithLoss([model.scores, "label"], ["probabilities", "loss"])[1]])
    optimizer.build_sgd(model, RATE, momentum=MOMENTUM, policy="poly", power=1.0, max_iter=len(batches))
    workspace.RunNetOnce(model.param_init_net)
    for name, x in head.state_dict().items():
        workspace.FeedBlob(f"fc.{name}", x.numpy())
    workspace.CreateNet(model.net, input_blobs=["image", "label"])
    losses = []
    for images, labels in batches:
        workspace.FeedBlob("image", images)
        workspace.FeedBlob("label", labels)
        workspace.RunNet(model.net)
        losses.append(workspace.FetchBlob("loss").item())
    return losses, minifw.load(model.to_onnx()).run([test_images])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to make of each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    (images, labels), (test_images, test_labels) = data("train"), data("t10k")
    trained = resnet().eval()
    trained.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))

    def report(title, train, source):
        accuracies = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            rng = np.random.default_rng(seed)
            whole = len(labels) // BATCH * BATCH
            order = np.concatenate([rng.permutation(len(labels))[:whole] for _ in range(options.epochs)])
            batches = [(images[chosen], labels[chosen]) for chosen in order.reshape(-1, BATCH)]
            losses, scores = train(source, torch.nn.Linear(trained.fc.in_features, CLASSES), batches, test_images)
            accuracies.append(f"{(scores.argmax(axis=1) == test_labels).mean():.1%}")
        first_losses = ", ".join(f"{loss:.4f}" for loss in losses[:3])
        print(f"| {title} | {', '.join(accuracies)} | {first_losses} |", flush=True)

    print("| Trained in | Test accuracy | The last run's first losses |\n|---|---|---|")
    report("PyTorch", in_pytorch, trained)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.onnx")
        for title, settings in EXPORTS.items():
            example = (torch.from_numpy(images[:2]),)
            torch.onnx.export(copy.deepcopy(trained), example, path, input_names=["image"], **settings)
            report(f"minifw, from {title}", in_minifw, path)


if __name__ == "__main__":
    main()
