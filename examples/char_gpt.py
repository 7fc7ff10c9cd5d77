"""Trains a character-level GPT on a text file, by default on Python's own help pages, and prints a sample.

The defaults are nanoGPT's recipe for a laptop. The last tenth of the text is held out.
"""

import argparse
import sys
import time
from pydoc_data.topics import topics

import meganeura as mn


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", help="a UTF-8 file")
    parser.add_argument("--mamba", action="store_true", help="train a Mamba instead, which has no heads and no dropout")
    parser.add_argument("--prototypes", action="store_true", help="give the Mamba a head of fixed prototypes")
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    parser.add_argument("--batch", type=int, default=12, help="sequences in a step")
    parser.add_argument("--context", type=int, default=64, help="characters in a sequence")
    parser.add_argument("--width", type=int, default=128, help="of the residual stream")
    parser.add_argument("--layers", type=int, default=4, help="transformer blocks")
    parser.add_argument("--heads", type=int, default=4, help="of attention")
    parser.add_argument("--dropout", type=float, default=0.0, help="probability")
    parser.add_argument("--sample", type=int, default=400, help="characters to write at the end")
    parser.add_argument("--seed", type=int, default=0, help="of weights, batches and the sample")
    parser.add_argument("--device", default="auto", help="auto, cpu or gpu")
    args = parser.parse_args()
    if (args.prototypes and not args.mamba) or (args.mamba and args.dropout):
        parser.error("--prototypes is only for --mamba, and --dropout only for the GPT")

    text = mn.data.read_text(args.text) if args.text else "\n".join(topics.values())
    if len(text) < (least := 10 * (args.context + 1)):
        sys.exit(f"the text has {len(text)} characters, but --context {args.context} needs at least {least}")
    characters = mn.data.Characters(text)
    ids, cut = characters.encode(text), len(text) * 9 // 10
    mn.seed(args.seed)
    if args.mamba:
        head = mn.nn.PrototypeHead(args.width, len(characters)) if args.prototypes else None
        model = mn.models.MambaLM(len(characters), args.width, args.layers, head=head)
    else:
        model = mn.models.GPT(len(characters), args.context, args.width, args.layers, args.heads, args.dropout)
    print(f"{model} on {len(text):,} characters of {len(characters)} kinds", flush=True)

    start = time.perf_counter()
    history = mn.fit(
        model,
        mn.data.windows(ids[:cut], args.context),
        loss=mn.cross_entropy,
        optimizer=mn.AdamW(
            mn.warmup_cosine(1e-3, min(100, args.steps), args.steps, 1e-4), (0.9, 0.99), weight_decay=0.1
        ),
        clip_norm=1.0,
        batch_size=args.batch,
        steps=args.steps,
        validation=mn.data.windows(ids[cut:], args.context, stride=args.context),
        validate_every=250,
        device=args.device,
        seed=args.seed,
        progress=True,
    )
    seconds, device = time.perf_counter() - start, history.trainer.report.device
    first, last = history.loss[0], history.validation[-1]["loss"]
    print(f"loss {first:.4f} -> {last:.4f} (held out) in {seconds:.0f} s on {device}\n")
    print(characters.decode(model.generate(ids[:1], args.sample, temperature=0.8, seed=args.seed, device=args.device)))


if __name__ == "__main__":
    try:
        main()
    except mn.Error as error:
        sys.exit(str(error))
