"""Replace the packaged encoder with that of the model whose stream line is on standard input."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from v2gcli.models.pretrained import PACKAGED_WEIGHTS, has_packaged_weights
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig


def pack_encoder(model_directory: Path) -> bytes:
    """Return the encoder's weights as safetensors, with the matrices in float16."""
    config = StudentModelConfig.read(model_directory)
    if not has_packaged_weights(config.student, config.arguments):
        sys.exit(f"{model_directory} does not have the architecture of {PACKAGED_WEIGHTS.name}")
    return save(
        {
            name.removeprefix("encoder."): tensor.astype(np.float16) if tensor.ndim > 1 else tensor
            for name, tensor in load_file(model_directory / WEIGHTS_FILE).items()
            if name.startswith("encoder.")
        }
    )


if __name__ == "__main__":
    PACKAGED_WEIGHTS.write_bytes(pack_encoder(Path(json.load(sys.stdin)["path"])))
