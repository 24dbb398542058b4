"""Fine-tune one of timm's models on a sample of Fashion-MNIST. It is plain PyTorch but for one line.

python fine_tune_timm.py                          resnet18.a1_in1k, which it downloads
python fine_tune_timm.py mobilenetv2_100.ra_in1k  any other convnet; without a tag, it starts from random weights
"""

import sys
import time
from importlib.resources import files

import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from minifw.io.idx import read_images

EPOCHS, BATCH, LEARNING_RATE = 3, 64, 2e-3


def data(part):
    """The grey images at twice their size, from -1 to 1."""
    sample = read_images(files("minifw.cli") / "fashion_mnist", part)
    images = functional.interpolate(torch.tensor(sample.images)[:, None] / 127.5 - 1, scale_factor=2)
    return TensorDataset(images, torch.tensor(sample.labels).long())


torch.manual_seed(0)
name = sys.argv[1] if sys.argv[1:] else "resnet18.a1_in1k"
model = timm.create_model(name, pretrained="." in name, in_chans=1, num_classes=10)
model = torch.compile(model, backend="minifw")

batches = DataLoader(data("train"), BATCH, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=EPOCHS * len(batches))
for epoch in range(EPOCHS):
    start = time.perf_counter()
    total = 0.0
    for images, labels in batches:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        total += loss.item()
    print(f"epoch {epoch + 1}: loss {total / len(batches):.3f} in {time.perf_counter() - start:.1f} s")

model.eval()
tests = data("t10k")
with torch.no_grad():
    right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in DataLoader(tests, BATCH))
print(f"accuracy: {right / len(tests):.1%}")
