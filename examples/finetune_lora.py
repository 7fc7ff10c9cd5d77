"""Fine-tunes a pretrained language model with LoRA on a text file, by default on Python's own help pages.

It needs the extra `hub`. The end of the text is held out. The adapter alone is saved in OUT/adapter, for
`nn.load_lora` or peft, and the merged model in OUT/merged, for `models.from_pretrained` or transformers.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import meganeura as mn


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default="finetuned", help="a folder")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--steps", type=int, default=100, help="of training")
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-3, help="the highest learning rate")
    parser.add_argument("--sample", type=int, default=100, help="tokens to write at the end")
    parser.add_argument("--seed", type=int, default=0, help="of adapters, batches and the sample")
    parser.add_argument("--device", default="auto", help="auto, cpu or gpu")
    args = parser.parse_args()

    text = mn.data.read_text(args.text) if args.text else "\n".join(topics.values())
    tokenizer = mn.models.load_tokenizer(args.model)
    ids = tokenizer.encode(text)
    if len(ids) < (least := 10 * (args.length + 1)):
        sys.exit(f"the text has {len(ids)} tokens, but --length {args.length} needs at least {least}")
    cut = len(ids) - min(len(ids) // 10, 32 * args.length + 1)
    mn.seed(args.seed)
    model = mn.nn.add_lora(mn.models.from_pretrained(args.model), args.rank)
    trained = sum(x.size for x in model.parameters() if not x.frozen)
    print(f"{model}, of which {trained:,} are trained, on {cut:,} tokens", flush=True)

    evaluate = mn.compile(lambda x, y: mn.cross_entropy(model(x), y), args.device)

    def held_out_loss():
        inputs, targets = mn.data.windows(ids[cut:], args.length, stride=args.length)
        return np.mean([evaluate(x[None], y[None]) for x, y in zip(inputs, targets)])

    start, before = time.perf_counter(), held_out_loss()
    mn.fit(
        model,
        mn.data.windows(ids[:cut], args.length),
        loss=mn.cross_entropy,
        optimizer=mn.AdamW(mn.warmup_cosine(args.lr, args.steps // 10, args.steps, args.lr / 10)),
        clip_norm=1.0,
        batch_size=args.batch,
        steps=args.steps,
        device=args.device,
        seed=args.seed,
        progress=True,
    )
    print(f"held-out loss {before:.4f} -> {held_out_loss():.4f} in {time.perf_counter() - start:.0f} s")

    mn.nn.save_lora(model, args.out / "adapter")
    mn.nn.merge_lora(model).save_pretrained(args.out / "merged")
    print(f"saved in {args.out}\n")
    prompt = ids[cut : cut + 16]
    options = {"temperature": 0.8, "top_p": 0.95, "stop": tokenizer.end_of_text}
    sample = model.generate(prompt, args.sample, seed=args.seed, device=args.device, **options)
    print(tokenizer.decode([*prompt, *sample]))


if __name__ == "__main__":
    try:
        main()
    except mn.Error as error:
        sys.exit(str(error))
