from tests.ops.conftest import device, seed_torch, three_threads

__all__ = ["device", "seed_torch", "three_threads"]
