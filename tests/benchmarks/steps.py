"""A student's training step, and timing helpers."""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

from tests.models.students.clouds import make_box_clouds, make_half_space_masks
from tests.models.students.reference import build_reference_student
from v2gcli.models.students.registry import build_encoder
from v2gcli.ops.allocator import disable_malloc_trimming

STUDENT_CASES = {
    "lean-small": ("lean", {"size": "small"}),
    "lean": ("lean", {}),
    "lean-large": ("lean", {"size": "large"}),
    "pointnet": ("pointnet", {}),
    "pointnet-full": ("pointnet", {"transforms": "full"}),
    "pointnet2": ("pointnet2", {}),
    "dgcnn": ("dgcnn", {}),
    "curvenet": ("curvenet", {}),
    "foldingnet": ("foldingnet", {}),
}
VIEW_COUNT, TEACHER_EMBED_DIM, CLASS_COUNT = 12, 512, 40


def build_step_parser(description, students):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if students:
        parser.add_argument("--students", nargs="+", choices=STUDENT_CASES, default=students)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=5, help="runs to time after the first")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def prepare_benchmark(options):
    """Configure the allocator, threads and seed, and return the clouds and their visibility masks."""
    disable_malloc_trimming()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    clouds = make_box_clouds(options.batch, options.points)
    return clouds.to(options.device), make_half_space_masks(clouds, VIEW_COUNT).to(options.device)


def read_clock(device):
    if device == "cuda":
        torch.cuda.synchronize()
    # With one thread, CPU time is wall time less the time taken by other processes.
    return time.process_time() if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def measure_minimum_seconds(function, options):
    times = []
    for _ in range(1 + options.repeats):
        start = read_clock(options.device)
        function()
        times.append(read_clock(options.device) - start)
    return min(times)


def build_dense_layer(in_channels, out_channels):
    return nn.Sequential(nn.Linear(in_channels, out_channels, bias=False), nn.BatchNorm1d(out_channels), nn.ReLU())


class TrainingStep:
    """The forward pass, a classifier of shapes or of `parts`, the backward pass and SGD; with masks, distillation."""

    def __init__(self, case, dtype, device, *, use_reference=False, parts=False):
        encoder = build_encoder(*STUDENT_CASES[case], segmentation=parts)
        self.encoder = build_reference_student(*STUDENT_CASES[case]) if use_reference else encoder
        self.decoder = encoder.build_point_decoder(0) if parts else None
        hidden = () if parts else build_dense_layer(encoder.global_embed_dim, 512)
        self.classify = nn.Sequential(*hidden, nn.Linear(self.decoder.out_channels if parts else 512, CLASS_COUNT))
        self.align = build_dense_layer(encoder.embed_dim, TEACHER_EMBED_DIM)
        modules = nn.ModuleList([self.encoder, self.decoder, self.classify, self.align]).to(device)
        self.optimiser = torch.optim.SGD(modules.parameters(), lr=1e-3, momentum=0.9)
        self.dtype, self.device = dtype, device

    def __call__(self, points, visible=None):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            output = self.encoder(points) if visible is None else self.encoder(points, visible)
            logits = self.classify(self.decoder(output).flatten(0, 1) if self.decoder else output.global_embedding)
            loss = functional.cross_entropy(logits, torch.randint(CLASS_COUNT, (len(logits),), device=self.device))
            if output.regularisation_loss is not None:
                loss = loss + output.regularisation_loss
            if visible is not None:
                aligned = self.align(output.view_embeddings.flatten(0, 1))
                loss = loss + functional.l1_loss(aligned, torch.rand(aligned.shape, device=self.device))
        del output
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
