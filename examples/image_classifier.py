"""Fine-tunes a pretrained image model on FOLDER/train and FOLDER/val, which hold a folder of images for each class.

It needs the extras `hub` and `images`. Without a folder it draws discs, squares and triangles to tell apart.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import meganeura as mn

RESNET = "microsoft/resnet-50"


def draw_shapes(folder):
    rng = np.random.default_rng(0)
    for split, count in ("train", 64), ("val", 16):
        for name, corners in ("disc", 60), ("square", 4), ("triangle", 3):
            (folder / split / name).mkdir(parents=True)
            for i in range(count):
                image = Image.fromarray(rng.integers(0, 100, (96, 128, 3), np.uint8))
                circle = (*rng.uniform([54, 40], [74, 56]), rng.uniform(20, 34))
                colour = tuple(rng.integers(128, 256, 3))
                ImageDraw.Draw(image).regular_polygon(circle, corners, rng.uniform(0, 360), colour)
                image.save(folder / split / name / f"{i}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="with train and val")
    parser.add_argument("--model", default=RESNET, help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default="image-classifier", help="a folder for the trained model")
    parser.add_argument(
        "--size", type=int, help="pixels of a side, for a ResNet; by default its own, or 64 for the shapes"
    )
    parser.add_argument("--epochs", type=int, default=8, help="of training")
    parser.add_argument("--lr", type=float, default=5e-4, help="the highest learning rate")
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu or cuda")
    args = parser.parse_args()

    folder, size = (
        args.folder or Path("shapes"),
        args.size or (64 if not args.folder and args.model == RESNET else None),
    )
    if not args.folder and not folder.exists():
        draw_shapes(folder)
    classes = mn.data.ImageFolder(folder / "train", 1).classes
    settings = {"id2label": dict(enumerate(classes))} | ({"image_size": size} if size else {})
    model = mn.models.from_pretrained(args.model, num_labels=len(classes), **settings)
    train = mn.data.ImageFolder(folder / "train", augment=True, **model.preprocessing)
    val = mn.data.ImageFolder(folder / "val", classes=classes, **model.preprocessing)
    steps = args.epochs * -(-len(train) // 16)

    history = mn.fit(
        model,
        train,
        loss=mn.cross_entropy,
        optimizer=mn.AdamW(mn.warmup_cosine(args.lr, steps // 10, steps)),
        batch_size=16,
        epochs=args.epochs,
        validation=val,
        metrics=["accuracy"],
        device=args.device,
    )
    model.save_pretrained(args.out)
    print(f"accuracy {history.validation[-1]['accuracy']:.3f} on {len(val)} images; saved in {args.out}")


if __name__ == "__main__":
    try:
        main()
    except mn.Error as error:
        sys.exit(str(error))
