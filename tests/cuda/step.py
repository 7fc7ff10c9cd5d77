"""A step of a workload, for compute-sanitizer: python -m tests.cuda.step WORKLOAD [PRECISION]"""

import sys

from benchmarks.workloads import WORKLOADS

if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[1]]
    trainer = workload.trainer("cuda", *sys.argv[2:] or ["bfloat16"])
    print(*sys.argv[1:], float(trainer.step(*workload.batches()[0])))
