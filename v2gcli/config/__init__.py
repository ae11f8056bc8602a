"""Each stage's settings, and the recipes. Nothing here imports torch, so that a cache hit is fast."""
