"""The training loop, with its data loaders, tasks, losses and post-training calibration."""
