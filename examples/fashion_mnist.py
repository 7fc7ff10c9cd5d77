"""Trains a classifier on Fashion-MNIST (or MNIST), from a folder with its four IDX files, plain or gzipped.

On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts them in /usr/share/datasets/fashion-mnist.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import meganeura as mn
from meganeura import nn


def load(folder, split):
    def read(kind):
        # Some copies are named train-images.idx3-ubyte.
        found = sorted(path for path in folder.glob(f"{split}-{kind}?idx?-ubyte*") if path.is_file())
        if not found:
            sys.exit(f"{folder} has no file {split}-{kind}-idx*-ubyte, with or without .gz")
        return mn.data.read_idx(found[0])

    return read("images")[:, None].astype(np.float32) / 127.5 - 1, read("labels")


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    parser.add_argument("--epochs", type=int, help="default: 10 for the MLP, 6 for the CNN")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    train, test = load(args.folder, "train"), load(args.folder, "t10k")
    model, epochs = (mlp(), args.epochs or 10) if args.model == "mlp" else (cnn(), args.epochs or 6)
    steps = epochs * -(-len(train[0]) // 128)
    start = time.perf_counter()
    history = mn.fit(
        model,
        train,
        loss=mn.cross_entropy,
        optimizer=mn.AdamW(lr=mn.warmup_cosine(2e-3, steps // 20, steps)),
        batch_size=128,
        epochs=epochs,
        validation=test,
        metrics=["accuracy"],
        device=args.device,
        progress=True,
    )
    accuracy, seconds = history.validation[-1]["accuracy"], time.perf_counter() - start
    print(f"test accuracy {accuracy:.4f} after {seconds:.0f} s on {history.trainer.report.device}")


if __name__ == "__main__":
    try:
        main()
    except mn.Error as error:
        sys.exit(str(error))
