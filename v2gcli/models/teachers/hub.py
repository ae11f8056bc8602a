"""Fetching a timm backbone's published weights."""

import errno
from pathlib import Path

from v2gcli import progress
from v2gcli.datasets.downloads import configure_hub_client
from v2gcli.errors import InputError

WEIGHTS_FILE = "model.safetensors"


def check_backbone_name(backbone: str) -> None:
    import timm

    if not timm.is_model(backbone):
        raise InputError(f"--backbone {backbone}: timm has no such model; timm.list_models() names those that it has")


def download_weights(backbone: str, revision: str | None = None, *, refresh: bool = False) -> tuple[Path, str]:
    """Return the weights' path in the Hugging Face cache, and their revision. A cache hit makes no request.

    Args:
        backbone: A timm model name.
        revision: A hub commit. The default is the cached revision of the main branch, or else its latest.
        refresh: Ask the hub for the latest revision even if one is cached.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = _get_repository(backbone)
    path = None if refresh else try_to_load_from_cache(repository, WEIGHTS_FILE, revision=revision)
    if not isinstance(path, str):
        progress.log_info(f"looking for the weights of {backbone} at huggingface.co/{repository}")
        configure_hub_client()
        try:
            path = hf_hub_download(repository, WEIGHTS_FILE, revision=revision)
        except Exception as error:  # the hub client passes on whatever its transport raises
            raise InputError(
                f"the pretrained weights of {backbone} cannot be fetched from huggingface.co/{repository}: "
                f"{_explain_failure(error, backbone, revision)}, or give train-teacher --weights FILE or "
                "--no-pretrained."
            ) from error
    return Path(path), Path(path).parent.name


def _get_repository(backbone: str) -> str:
    import timm

    check_backbone_name(backbone)
    try:
        repository = timm.get_pretrained_cfg(backbone).hf_hub_id  # type: ignore[union-attr]
    except RuntimeError as error:
        raise InputError(f"--backbone {backbone}: {error}") from error
    if not repository:
        raise InputError(f"--backbone {backbone} has no published weights; pass --weights FILE or --no-pretrained")
    return repository


def _explain_failure(error: Exception, backbone: str, revision: str | None) -> str:
    """Return the cause of a failed download, followed by its remedy."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

    cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
    fetch_command = f"`v2g fetch --backbone {backbone}`"
    match cause.response.status_code if isinstance(cause, HfHubHTTPError) else cause:
        case 401:
            return "HTTP 401, not authenticated. Run `hf auth login` or set HF_TOKEN to a valid token"
        case 403:
            return (
                "HTTP 403, access denied. Accept the model's terms on that page, and check that your token and "
                "proxy allow it"
            )
        case 404:
            return (
                f"HTTP 404, it has no {WEIGHTS_FILE} at revision {revision or 'main'}. Check HF_ENDPOINT if it is "
                "set, choose another --backbone"
            )
        case int(status_code):
            return f"HTTP {status_code} from the server. Try again later"
        case OfflineModeIsEnabled():
            return f"they are not cached, and HF_HUB_OFFLINE is set. Run {fetch_command} without it"
        case OSError(filename=str()) | OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the cache is not writable ({cause}). Set HF_HOME to a writable directory with free space"
        case _:
            return f"{type(cause).__name__} ({cause}). Run {fetch_command} where there is a network"
