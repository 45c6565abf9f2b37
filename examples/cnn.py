"""A small CNN on Fashion-MNIST. The five lines that differ from plain PyTorch are marked.

    python examples/cnn.py [FOLDER]

The folder is as for federated.py, which reads it.
"""

import sys
from pathlib import Path

import torch
from federated import FOLDER, read
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shmps.torch  # 1


def make_model():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
        )

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def train(worker, model, loader):
    optimizer = shmps.torch.attach(model, worker)  # 2
    for images, labels in optimizer.batches(loader, epochs=2):  # 3
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()


def tensors(folder, part):
    images, labels = read(folder, part)
    return torch.tensor(images).view(-1, 1, 28, 28), torch.tensor(labels).long()


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else FOLDER
    torch.manual_seed(0)
    model, loader = make_model(), DataLoader(TensorDataset(*tensors(folder, "train")), batch_size=128, shuffle=True)
    result = shmps.launch(train, shmps.torch.tables(model, shmps.Adam(2e-3)), args=(model, loader))  # 4
    model = shmps.torch.load(model, result.snapshot).eval()  # 5
    images, labels = tensors(folder, "t10k")
    with torch.no_grad():
        guesses = torch.cat([model(part / 255).argmax(1) for part in images.split(500)])
    print(f"test accuracy {(guesses == labels).float().mean():.4f}")
