"""Makes every adapter pass for an Apple M2. Python runs this file at its start if the folder is on its path."""

import sys
from importlib.machinery import PathFinder

# What wgpu 29 reports on Apple silicon. Where an adapter offers less, such as smaller buffers, that stays.
LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffers-per-shader-stage": 12,
    "max-dynamic-storage-buffers-per-pipeline-layout": 8,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 12,
    "max-compute-workgroup-storage-size": 2**15,
    "max-compute-invocations-per-workgroup": 1024,
    "max-compute-workgroup-size-x": 1024,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffer-binding-size": 2**32 - 4,
    "min-storage-buffer-offset-alignment": 32,
    "min-uniform-buffer-offset-alignment": 256,
}


def as_apple(adapter):
    for name, limit in LIMITS.items():
        adapter.limits[name] = (max if name.startswith("min") else min)(adapter.limits[name], limit)
    adapter.info["device"] = "Apple M2"
    return adapter


class Finder:
    """Waits until wgpu is imported, since some tests check that it is not."""

    def find_spec(self, name, path, target=None):
        if name != "wgpu.backends.wgpu_native":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            adapters = module.gpu.enumerate_adapters_sync
            module.gpu.enumerate_adapters_sync = lambda: list(map(as_apple, adapters()))

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
