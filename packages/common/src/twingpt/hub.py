"""Files from the Hugging Face hub."""

from pathlib import Path

from twingpt.errors import UserError


def download(name: str, patterns: list[str]) -> Path:
    """The cached folder that holds those files of hub repository `name` that match `patterns`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    # The client raises its own errors, its HTTP library's and OSError, with no common base.
    except Exception as error:
        raise UserError(
            f"'{name}' is not a path on this machine, and could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Check the spelling and the network; "
            "a private or gated model needs `hf auth login`."
        ) from error
