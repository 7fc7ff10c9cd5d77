"""Trains a small diffusion U-Net, and draws pictures with it.

It learns from an IDX file of grey pictures, such as Fashion-MNIST's train-images-idx3-ubyte.gz, or else from discs.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

import meganeura as mn
from meganeura import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, time_width):
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.time = nn.Linear(time_width, outputs)
        self.second = nn.Sequential(nn.GroupNorm(4, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self, width):
        self.time = nn.Sequential(nn.Linear(32, 4 * width), nn.SiLU())
        self.enter = nn.Conv2d(1, width, 3, padding=1)
        self.fine = Block(width, width, 4 * width)
        self.down = nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)
        self.coarse = Block(2 * width, 2 * width, 4 * width)
        self.norm, self.attention = nn.LayerNorm(2 * width), nn.Attention(2 * width, heads=2)
        self.up = nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1)
        self.joined = Block(2 * width, width, 4 * width)
        self.leave = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, x, t):
        angles = t[:, None] * np.geomspace(1, 100, 16)
        time = self.time(mn.concat([mn.sin(angles), mn.cos(angles)], axis=1))
        fine = self.fine(self.enter(x), time)
        x = self.coarse(self.down(fine), time)
        pixels = x.reshape(*x.shape[:2], -1).swapaxes(1, 2)
        x = x + self.attention(self.norm(pixels)).swapaxes(1, 2).reshape(x.shape)
        return self.leave(self.joined(mn.concat([self.up(x), fine], axis=1), time))


def shares(t):
    """Of picture and of noise, from t = 0 (clean) to 1 (noise alone)."""
    angle = t.reshape(-1, 1, 1, 1) * (np.pi / 2)
    return mn.cos(angle), mn.sin(angle)


class Diffusion(nn.Module):
    """The net predicts the velocity, which unlike the noise says something of the picture even at t = 1."""

    def __init__(self, width):
        self.net = UNet(width)

    def forward(self, clean):
        t, noise = mn.random.uniform(len(clean)), mn.random.normal(clean.shape)
        a, b = shares(t)
        return mn.mse_loss(self.net(a * clean + b * noise, t), a * noise - b * clean)

    def denoise(self, x, t, earlier):
        """One step of DDIM. The times are arguments, so that one program serves all steps."""
        (a, b), velocity = shares(t), self.net(x, t)
        clean, noise = mn.clip(a * x - b * velocity, -1, 1), b * x + a * velocity
        a, b = shares(earlier)
        return a * clean + b * noise


def discs(count, rng):
    y, x = np.mgrid[:12, :12]
    row, column, radius = rng.uniform([3, 3, 2], [8, 8, 4], (count, 3)).T[..., None, None]
    return np.where(np.hypot(y - row, x - column) < radius, 255, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--run-dir", help="keeps checkpoints there, and resumes from them")
    parser.add_argument("--output", type=Path, default="samples.pgm")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    pictures = mn.data.read_idx(args.pictures) if args.pictures else discs(4096, rng)
    if pictures.ndim != 3 or pictures.shape[1] % 2 or pictures.shape[2] % 2:
        sys.exit(f"{args.pictures} must hold pictures of even height and width, but has shape {pictures.shape}")
    model = Diffusion(args.width)
    history = mn.fit(
        model,
        (pictures[:, None].astype(np.float32) / 127.5 - 1,),
        optimizer=mn.AdamW(lr=mn.warmup_cosine(3e-3, args.steps // 20, args.steps)),
        steps=args.steps,
        ema=1 - 10 / max(args.steps, 10),
        run_dir=args.run_dir,
        resume=args.run_dir is not None,
        device=args.device,
    )
    print(f"loss {history.loss[0]:.3f} -> {np.mean(history.loss[-20:]):.3f}")

    denoise, x = mn.compile(model.denoise, args.device), rng.normal(size=(8, 1, *pictures.shape[1:]))
    times = np.linspace(np.ones(8), 0, 31)
    with history.trainer.averaged():
        for t, earlier in itertools.pairwise(times):
            x = denoise(x, t, earlier)
    row = np.hstack((x[:, 0] + 1) * 127.5).round().astype(np.uint8)
    args.output.write_bytes(b"P5 %d %d 255\n" % row.shape[::-1] + row.tobytes())
    print(f"wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except mn.Error as error:
        sys.exit(str(error))
