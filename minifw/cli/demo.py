"""`minifw demo`: train a small convnet, test it, export it, and predict with the exported copy."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from minifw import core, workspace
from minifw.cli.source import precision_option
from minifw.io import mobile_exporter
from minifw.io.idx import LabelledImages, read_images
from minifw.modeling import brew, optimizer
from minifw.modeling.model_helper import ModelHelper
from minifw.proto import caffe2_pb2
from minifw.proto.precision import Precision

SAMPLE = Path(__file__).parent / "fashion_mnist"
MODEL_FILES = ("init_net.pb", "predict_net.pb")
BATCH, TEST_BATCH = 64, 250
LEARNING_RATE, WEIGHT_DECAY = 0.05, 5e-4
WARM_UP = 0.2
"""The share of the steps in which the rate rises from 0. In the others it falls back."""
SHRINKAGE = 4
"""The factor by which the two pools divide an image's height and width."""


def add_layers(model: ModelHelper, size: tuple[int, ...], classes: int, is_test: bool) -> Any:
    """From `data`, grey images of this size, to a score for each class."""

    def block(x: Any, name: str, dim_in: int, dim_out: int, group: int = 1) -> Any:
        x = brew.conv(model, x, name, dim_in, dim_out, kernel=3, pad=1, group=group, no_bias=True)
        x = brew.spatial_bn(model, x, f"{name}_bn", dim_out, is_test=is_test)
        return brew.relu(model, x, f"{name}_relu")

    x = block("data", "conv1", 1, 16)
    x = brew.max_pool(model, x, "pool1", kernel=2, stride=2)
    x = block(x, "conv2", 16, 32)
    x = block(x, "conv3", 32, 32)
    x = brew.max_pool(model, x, "pool2", kernel=2, stride=2)
    x = block(x, "conv4", 32, 64)
    x = block(x, "conv5", 64, 64)
    x = block(x, "depthwise", 64, 64, group=64)
    x = brew.dropout(model, x, "dropout", ratio=0.25, is_test=is_test)
    return brew.fc(model, x, "scores", 64 * (size[0] // SHRINKAGE) * (size[1] // SHRINKAGE), classes)


def as_input(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    return images[:, None] * np.float32(1 / 255)


def schedule(steps: int) -> dict[str, Any]:
    peak = max(round(WARM_UP * steps), 1)
    rise = {"policy": "linearWarmup", "num_iter": peak}
    fall = {"policy": "slope", "num_iter_1": peak, "num_iter_2": steps + 1, "multiplier_1": 1.0, "multiplier_2": 0.0}
    stages = {f"sub_policy_{k}_{key}": value for k, stage in enumerate((rise, fall)) for key, value in stage.items()}
    return {"policy": "composite", "sub_policy_num_iters": [peak, steps], **stages}


def train(data: LabelledImages, classes: int, epochs: int, seed: int, precision: Precision | None = None) -> None:
    """Under MPI, the ranks share each batch."""
    from minifw.modeling import data_parallel

    batch = min(BATCH, len(data.labels))
    batches = len(data.labels) // batch
    model = ModelHelper("train")
    scores = add_layers(model, data.images.shape[1:], classes, is_test=False)
    _, loss = model.SoftmaxWithLoss([scores, "label"], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    data_parallel.parallelize(model)
    optimizer.add_weight_decay(model, WEIGHT_DECAY)
    optimizer.build_sgd(model, LEARNING_RATE, momentum=0.9, **schedule(epochs * batches))
    model.param_init_net.set_rand_seed(seed)
    model.net.set_rand_seed(seed + 1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"], precision=precision)

    rng, quiet = np.random.default_rng(seed), data_parallel.rank() > 0
    with tqdm(total=epochs * batches * batch, desc="training", unit=" images", disable=quiet or None) as progress:
        for epoch in range(epochs):
            total = 0.0
            order = rng.permutation(len(data.labels))[: batches * batch].reshape(batches, batch)
            for chosen in data_parallel.shard(order.T).T:
                workspace.FeedBlob("data", as_input(data.images[chosen]))
                workspace.FeedBlob("label", data.labels[chosen].astype(np.int32))
                workspace.RunNet(model.net)
                total += workspace.FetchBlob(loss).item()
                progress.update(batch)
            total = data_parallel.mean(total)
            if not quiet:
                progress.write(f"epoch {epoch + 1} of {epochs}: loss {total / batches:.3f}")


def test(data: LabelledImages, classes: int) -> tuple[ModelHelper, NDArray[np.float32]]:
    """The model for inference, which uses the trained parameters, and its class probabilities for each image."""
    model = ModelHelper("predict", init_params=False)
    scores = add_layers(model, data.images.shape[1:], classes, is_test=True)
    model.net.AddExternalOutput(brew.softmax(model, scores, "softmax"))
    workspace.CreateNet(model.net)
    probabilities = []
    for start in range(0, len(data.labels), TEST_BATCH):
        workspace.FeedBlob("data", as_input(data.images[start : start + TEST_BATCH]))
        workspace.RunNet(model.net)
        probabilities.append(workspace.FetchBlob("softmax"))
    return model, np.concatenate(probabilities)


def export_and_predict(model: ModelHelper, folder: Path, images: NDArray[np.uint8]) -> Any:
    paths = [folder / name for name in MODEL_FILES]
    for path, net in zip(paths, mobile_exporter.Export(workspace, model.net, model.params), strict=True):
        path.write_bytes(net.SerializeToString())
    return workspace.Predictor(paths[0], paths[1]).run({"data": as_input(images)})[0]


@click.command(epilog="Example: minifw demo --data ~/fashion-mnist --export model")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=SAMPLE,
    help="A folder with MNIST's four IDX files, gzipped or not.  [default: a sample of Fashion-MNIST]",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@precision_option
@click.option("--epochs", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True)
@click.option("--export", type=click.Path(file_okay=False, path_type=Path), help="Keep the model in this folder.")
def demo(data: Path, device: str, precision: Precision | None, epochs: int, seed: int, export: Path | None) -> None:
    """Train a convnet on Fashion-MNIST, then export it and predict with the copy. It also runs under mpiexec."""
    from minifw.modeling import data_parallel  # which joins the job, as no other command should

    training, held_out = read_images(data, "train"), read_images(data, "t10k")
    sizes = training.images.shape[1:], held_out.images.shape[1:]
    if sizes[0] != sizes[1] or min(sizes[0]) < SHRINKAGE:
        raise ValueError(f"the images need one size, at least {SHRINKAGE}x{SHRINKAGE}; got {sizes[0]} and {sizes[1]}")
    leads = data_parallel.rank() == 0
    if export and leads:
        export.mkdir(parents=True, exist_ok=True)
        if any((export / name).exists() for name in MODEL_FILES):
            raise FileExistsError(f"{export} already holds a model; choose another folder")
    classes = int(max(training.labels.max(), held_out.labels.max())) + 1
    if leads:
        click.echo(f"{len(training.labels)} training and {len(held_out.labels)} test images in {classes} classes")

    option = core.DeviceOption(caffe2_pb2.CPU)
    if device == "cuda":
        option = core.DeviceOption(caffe2_pb2.CUDA, data_parallel.local_rank() % (workspace.NumCudaDevices() or 1))
    with workspace.WorkspaceGuard(workspace.Workspace()), core.DeviceScope(option):
        train(training, classes, epochs, seed, precision)
        if not leads:
            return
        model, probabilities = test(held_out, classes)
        click.echo(f"test accuracy: {np.mean(probabilities.argmax(axis=1) == held_out.labels):.1%}")
        with tempfile.TemporaryDirectory() as scratch:
            reloaded = export_and_predict(model, export or Path(scratch), held_out.images[:TEST_BATCH])
    if not np.allclose(reloaded, probabilities[:TEST_BATCH], atol=1e-4):
        raise RuntimeError("the exported model does not give the trained model's results")
    click.echo(f"exported{f' to {click.format_filename(export)}' if export else ''} and reloaded")
    click.echo(f"predicted: {' '.join(map(str, reloaded[:10].argmax(axis=1)))}")
    click.echo(f"labels:    {' '.join(map(str, held_out.labels[:10]))}")
