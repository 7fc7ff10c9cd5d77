"""Times LoRA steps and decoding beside transformers with peft, in float32: python -m benchmarks.finetune

Each side has a process of its own. Both start from the same weights and adapters, on all linear layers but the head,
and must give the same first losses and the same greedy tokens. A step is as in benchmarks.steps. Decoding is timed from
the first new token to the last, without adapters. A figure is the median of five runs; the sides take turns.
"""

import argparse
import tempfile
import time
from functools import partial

import numpy as np

import meganeura as mn

from .timing import Process, heading, medians, row, seconds_a_step

_side = {}  # in a side's own process


class Ours:
    def __init__(self, args):
        self.model, self.device = mn.models.from_pretrained(args.model), args.device
        self.version = f"meganeura on {args.device}"

    def tokens(self, prompt, count):
        """Each with the time at which it came."""
        return [(x, time.perf_counter()) for x in self.model.stream(prompt, count, temperature=0, device=self.device)]

    def stepper(self, adapter):
        mn.nn.load_lora(self.model, adapter)
        return mn.Trainer(self.model, mn.cross_entropy, mn.AdamW(1e-4), device=self.device).step


class Theirs:
    def __init__(self, args):
        import peft
        import torch
        import transformers

        torch.backends.cuda.matmul.allow_tf32 = False
        self.device = "cuda" if args.device == "gpu" else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(self.device)
        self.version = f"transformers {transformers.__version__}, peft {peft.__version__}, PyTorch {torch.__version__}"

    def tokens(self, prompt, count):
        import torch

        found, ids = [], torch.tensor(prompt[None], device=self.device)

        def note(ids, scores, **_):
            found.append((int(ids[0, -1]), time.perf_counter()))
            return torch.zeros(1, dtype=torch.bool, device=self.device)

        options = {"do_sample": False, "eos_token_id": None, "stopping_criteria": [note]}
        self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
        return found

    def stepper(self, adapter):
        import peft
        import torch

        model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True).train()
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4, fused=True)

        def step(*batch):
            ids, labels = (torch.from_numpy(x).to(self.device) for x in batch)
            optimizer.zero_grad()
            logits = model(input_ids=ids, use_cache=False).logits
            (loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())).backward()
            optimizer.step()
            return loss.detach()

        return step


def start(kind, args):
    _side["side"] = kind(args)
    return _side["side"].version


def tokens(prompt, count):
    return _side["side"].tokens(prompt, count)


def seconds_a_token(process, prompt, count):
    times = [at for _, at in process.call(tokens, prompt, count + 1)]
    return (times[-1] - times[0]) / count


def first_losses(adapter, batches):
    _side.update(step=_side["side"].stepper(adapter), batches=batches)
    return [float(_side["step"](*batch)) for batch in batches]


def timed(count):
    return seconds_a_step(_side["step"], _side["batches"], count)


def show(what, seconds):
    row(what, *(f"{1 / x:.2f}" for x in seconds.values()), f"{seconds[Theirs] / seconds[Ours]:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder, without dropout")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each of five runs")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="of a training sequence")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 900], help="their lengths")
    parser.add_argument("--tokens", type=int, default=64, help="decoded in a run")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as adapter:
        model, rng = mn.nn.add_lora(mn.models.from_pretrained(args.model), args.rank), np.random.default_rng(0)
        mn.nn.save_lora(model, adapter)
        vocabulary = len(model.parameters()[0])  # of the embedding
        del model
        sides = {kind: Process() for kind in (Ours, Theirs)}
        versions = [process.call(start, kind, args) for kind, process in sides.items()]

        heading("a second", "meganeura", "transformers", "ours / theirs")
        for length in args.prompts:
            prompt = rng.integers(0, vocabulary, length)
            ours, theirs = ([x for x, _ in side.call(tokens, prompt, args.tokens + 1)] for side in sides.values())
            np.testing.assert_array_equal(ours, theirs, err_msg="the tokens differ")
            # The count is fixed, because a token costs more the later it comes.
            turns = [[seconds_a_token(side, prompt, args.tokens) for side in sides.values()] for _ in range(5)]
            show(f"tokens, after a prompt of {length}", dict(zip(sides, np.median(turns, 0))))

        batches = list(rng.integers(0, vocabulary, (4, 2, args.batch, args.length)))
        ours, theirs = (side.call(first_losses, adapter, batches) for side in sides.values())
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, err_msg="the losses differ")
    seconds = medians({kind: partial(side.call, timed) for kind, side in sides.items()}, args.seconds)
    show(f"LoRA steps, rank {args.rank}, {args.batch} × {args.length}", seconds)
    for side in sides.values():
        side.close()
    print("\n" + "; ".join(versions))


if __name__ == "__main__":
    main()
