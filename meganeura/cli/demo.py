"""Train a small language model on Python's own help pages, and print what it writes. It needs no download."""

from __future__ import annotations

import argparse
import time

from ..data import Characters, windows
from ..models import GPT
from ..nn.init import seed
from ..ops.losses import cross_entropy
from ..optim import AdamW, warmup_cosine
from ..train.fit import Run, fit
from .settings import DEVICES

_CONTEXT, _STEPS, _SECONDS = 64, 1000, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help=DEVICES)


def run(arguments: argparse.Namespace) -> None:
    from pydoc_data.topics import topics  # half a megabyte, which the other commands need not load

    characters = Characters(text := "\n".join(topics.values()))
    ids = characters.encode(text)
    seed(0)
    model = GPT(len(characters), _CONTEXT, width=128, layers=4, heads=4)
    print(f"{model!r} on {len(text):,} characters of Python's help pages", flush=True)
    times = [time.monotonic()]

    def stop_in_time(run: Run) -> None:
        """Compiling does not count, or a slow compiler would leave no time to learn."""
        times.append(time.monotonic())
        if times[-1] - times[1] >= _SECONDS:
            run.stop()

    history = fit(
        model,
        windows(ids[: -100 * _CONTEXT], _CONTEXT),
        validation=windows(ids[-100 * _CONTEXT :], _CONTEXT, stride=_CONTEXT),
        loss=cross_entropy,
        optimizer=AdamW(warmup_cosine(2e-3, 50, _STEPS, 2e-4), (0.9, 0.99)),
        clip_norm=1.0,
        batch_size=12,
        steps=_STEPS,
        callbacks=[stop_in_time],
        device=arguments.device,
        seed=0,
    )
    print(
        f"{len(history.loss):,} steps in {times[-1] - times[0]:.0f} s on {history.trainer.report.device}: "
        f"loss {history.loss[0]:.2f} -> {history.validation[-1]['loss']:.2f} (held out). It writes:\n"
    )
    prompt = "The "
    written = model.generate(characters.encode(prompt), 300, temperature=0.7, seed=0, device=arguments.device)
    print(prompt + characters.decode(written))
    print("\nTo train on a text of your own, run `meganeura train FILE`.")
