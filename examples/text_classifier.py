"""Fine-tunes DistilBERT to classify texts. It needs the extra `hub`.

Without a file, it learns from which of five modules of Python a line of documentation comes.
"""

import argparse
import csv
import importlib
import inspect
import io
import random

import meganeura as mn

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("csv", nargs="?", help='a UTF-8 file with the columns "text" and "label"')
parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the Hub, or a folder")
parser.add_argument("--out", default="text-classifier", help="a folder, for from_pretrained or transformers")
parser.add_argument("--epochs", type=int, default=3, help="passes over the texts")
parser.add_argument("--device", default="auto", help="auto, cpu, gpu or cuda")
args = parser.parse_args()


def documented(name):
    members = [x for _, x in inspect.getmembers(importlib.import_module(name), callable)]
    members += [x for kind in members if inspect.isclass(kind) for x in vars(kind).values() if callable(x)]
    lines = sorted({x.__doc__.strip().partition("\n")[0] for x in members if x.__doc__})
    return [{"text": line, "label": name} for line in lines if "__" not in line]


if args.csv:
    rows = list(csv.DictReader(io.StringIO(mn.data.read_text(args.csv))))
    if not rows or not {"text", "label"} <= rows[0].keys():
        parser.error(f'{args.csv} needs a first line that names the columns "text" and "label", and rows below it')
else:
    rows = [row for name in ("decimal", "logging", "mailbox", "os", "asyncio") for row in documented(name)]
random.Random(0).shuffle(rows)

classes, tokenizer = sorted({row["label"] for row in rows}), mn.models.load_tokenizer(args.model)
train, held_out = (
    mn.data.Texts([row["text"] for row in part], [row["label"] for row in part], tokenizer, classes=classes)
    for part in (rows[len(rows) // 5 :], rows[: len(rows) // 5])
)
model = mn.models.from_pretrained(args.model, num_labels=len(classes), id2label=dict(enumerate(classes)))
history = mn.fit(
    model,
    train,
    validation=held_out,
    loss=mn.cross_entropy,
    metrics=["accuracy"],
    optimizer=mn.AdamW(5e-5),
    batch_size=16,
    epochs=args.epochs,
    device=args.device,
)
model.save_pretrained(args.out)
print(f"accuracy {history.validation[-1]['accuracy']:.3f} on {len(held_out)} held-out texts of {len(classes)} classes")
