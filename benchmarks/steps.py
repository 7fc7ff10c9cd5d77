"""Times a training step of each workload beside PyTorch: python -m benchmarks.steps --device cpu

A step takes a batch from host memory and does the forward pass, the mean cross-entropy, the backward pass and an AdamW
update, in strict float32. Both sides start from the same weights and must give the same first losses. A figure is
the median of five runs of many steps, each ending by reading the loss; the sides take turns.
"""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import meganeura as mn

from .mamba import jax_step
from .workloads import WORKLOADS

PEERS = {"eager": "PyTorch", "compile": "torch.compile", "jax": "JAX"}  # JAX runs only the Mamba
DEFAULTS = {"cpu": ["mlp", "cnn", "gpt-s", "mamba", "smollm2"], "gpu": list(WORKLOADS)}


def torch_step(workload, model, device, compiled):
    twin = workload.theirs()
    twin.load_state_dict({name: torch.from_numpy(value) for name, value in model.state_dict().items()})
    twin.to(device)
    decayed, exempt = ([p for p in twin.parameters() if (p.ndim > 1) == matrix] for matrix in (True, False))
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": exempt, "weight_decay": 0}], fused=True)

    def loss_of(x, y):
        return F.cross_entropy(twin(x).flatten(0, -2), y.flatten())

    if compiled:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if device == "cuda" else None)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(
            torch.from_numpy(x).to(device, non_blocking=True), torch.from_numpy(y).to(device, non_blocking=True)
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def seconds_a_step(step, batches, count):
    start = time.perf_counter()
    for i in range(count):
        loss = step(*batches[i % len(batches)])
    float(loss)
    return (time.perf_counter() - start) / count


def measure(name, device, peers, seconds):
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    mn.seed(0)
    model, batches = workload.ours(), [workload.batch(rng) for _ in range(8)]
    trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(), device=device)
    sides = {"meganeura": trainer.step}
    for peer in peers:
        if peer != "jax":
            sides[peer] = torch_step(workload, model, "cuda" if device == "gpu" else "cpu", peer == "compile")
        elif name == "mamba":
            sides[peer] = jax_step(model.state_dict())

    first, losses, counts = {}, {}, {}
    for side, step in sides.items():
        first[side] = seconds_a_step(step, batches, 1)
        losses[side] = [float(step(*batch)) for batch in batches[1:4]]
        np.testing.assert_allclose(losses[side], losses["meganeura"], rtol=1e-3, err_msg=f"{name}: {side} differs")
        counts[side] = max(2, round(seconds / seconds_a_step(step, batches, 3)))
    runs = {side: [] for side in sides}
    for _ in range(5):
        for side, step in sides.items():
            time.sleep(0.05)  # lets the other side's threads fall asleep
            runs[side].append(seconds_a_step(step, batches, counts[side]))

    ours, report = statistics.median(runs["meganeura"]), trainer.report
    theirs = [statistics.median(runs[peer]) if peer in runs else None for peer in peers]
    cells = [name, f"{ours * 1e3:.4g}", *(f"{t * 1e3:.4g} ({t / ours:.2f}×)" if t else "" for t in theirs)]
    cells += [
        " / ".join(f"{t:.1f}" for t in first.values()),
        str(report.dispatches),
        f"{report.peak_bytes / 2**20:.0f}",
    ]
    return cells, report.device


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: eager and jax; on a GPU eager and compile")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each run")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    peers = ["eager", "compile" if args.device == "gpu" else "jax"] if args.peers is None else args.peers
    if peers and args.device == "gpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; give --peers with nothing after it to time meganeura alone")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    heads = [
        "workload",
        "meganeura, ms",
        *(f"{PEERS[peer]}, ms" for peer in peers),
        "first step, s",
        "dispatches",
        "MiB",
    ]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for name in args.workloads or DEFAULTS[args.device]:
        cells, device = measure(name, args.device, peers, args.seconds)
        print("| " + " | ".join(cells) + " |", flush=True)
    print(f"\n{device}; PyTorch {torch.__version__} with {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
