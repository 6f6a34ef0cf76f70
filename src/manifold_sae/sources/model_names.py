"""Resolution of the short model names in SAE configs to Hugging Face repositories."""

from pathlib import Path

_REPOSITORIES = {
    "gpt2-small": "openai-community/gpt2",
    "distillgpt2": "distilbert/distilgpt2",
    "mistral-7b": "mistralai/Mistral-7B-v0.1",
    "mistral-7b-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-v0.1",
    "llama-2-7b": "meta-llama/Llama-2-7b-hf",
    "llama-2-7b-chat": "meta-llama/Llama-2-7b-chat-hf",
    "phi-3": "microsoft/Phi-3-mini-4k-instruct",
}
_OWNERS_BY_PREFIX = {
    "gpt2": "openai-community",
    "distilgpt2": "distilbert",
    "gemma-": "google",
    "pythia-": "EleutherAI",
    "gpt-neo": "EleutherAI",
    "gpt-j": "EleutherAI",
    "opt-": "facebook",
    "phi-": "microsoft",
    "qwen": "Qwen",
}


def resolve_model_name(name: str) -> str:
    """Resolve a short model name, such as `gpt2-small`.

    Args:
        name: A short name, a repository or a path.

    Returns:
        The repository of a known short name, or else `name` unchanged.
    """
    lowercase_name = name.lower()
    if "/" in name or lowercase_name in _REPOSITORIES:
        return _REPOSITORIES.get(lowercase_name, name)
    for prefix, owner in _OWNERS_BY_PREFIX.items():
        if lowercase_name.startswith(prefix):
            return f"{owner}/{name}"
    return name


def is_model_path(name: str) -> bool:
    """Return whether `name` is a directory, on this machine or another, and not a repository."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).is_absolute()
