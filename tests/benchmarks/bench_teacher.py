"""A teacher's training step, against the same step in torch's default memory layout with every layer training."""

import argparse
import time

import torch

from v2gcli.models.teachers.backbone import Backbone
from v2gcli.models.teachers.finetuned import MultiViewClassifier
from v2gcli.ops.allocator import disable_malloc_trimming
from v2gcli.training.runtime import has_bfloat16


def measure_milliseconds_per_image(teacher, images, bfloat16=False, repeats=4):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=bfloat16):
            logits = teacher.train().extract_features(images).logits
        logits.sum().backward()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:]) / images.shape[:2].numel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=112)
    size = parser.parse_args().size
    disable_malloc_trimming()
    images = torch.rand(16, 3, 1, size, size)
    baseline, tuned = (MultiViewClassifier(Backbone("mobilenetv2_100", size, None), 40) for _ in range(2))
    baseline.backbone.forward = lambda grey: baseline.backbone.network(grey.repeat(1, 3, 1, 1))
    results = {"default layout": measure_milliseconds_per_image(baseline, images)}
    results["channels last"] = measure_milliseconds_per_image(tuned.to(memory_format=torch.channels_last), images)
    tuned.backbone.freeze_early_layers(4)
    results["and early layers fixed"] = measure_milliseconds_per_image(tuned, images)
    if has_bfloat16(torch.device("cpu")):
        results["and bfloat16"] = measure_milliseconds_per_image(tuned, images, bfloat16=True)
    print(f"MobileNetV2 at {size} px, {torch.get_num_threads()} threads, in ms per image")
    for name, cost in results.items():
        print(f"  {name:<24}{cost:6.1f}{results['default layout'] / cost:6.1f}x")


if __name__ == "__main__":
    main()
