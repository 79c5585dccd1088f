"""Downloading from the Hugging Face hub, with an error that names the file and what really went wrong."""

from collections.abc import Sequence
from http.client import responses
from pathlib import Path

from lightning_vocal.errors import import_extra

_ADVICE = {
    401: "There is no such folder or model, or the model needs `hf auth login` and its terms accepted.",
    403: "Accept the model's terms on its page, or check that your token and network allow it.",
    404: "There is no such folder or model.",
}


def download(repository: str, names: Sequence[str]) -> Path:
    """The first of `names` that the repository has."""
    hub = import_extra("huggingface_hub", "pretrained")
    # A copy in the cache is used without asking the hub, so that a score's model never changes under a run.
    for name in names:
        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
    refusal = None
    for name in names:
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # what a cut connection raises depends on the hub's HTTP library
            cause = _first_cause(error)
            failure = OSError(
                f"Cannot download {name} of {repository} from the Hugging Face hub: {_explain(cause)}\n"
                "To work without the hub, give the path of a folder that holds the weights."
            )
            if _status(cause) not in (403, 404) or isinstance(cause, hub.errors.RepositoryNotFoundError):
                raise failure from error
            if _status(cause) == 403:  # go on, since a mirror may refuse a file that it merely lacks
                refusal = refusal or failure
    raise refusal or OSError(f"{repository} on the Hugging Face hub has none of {', '.join(names)}.")


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_cause(error: BaseException) -> BaseException:
    """The hub's library words most failures as a file that is not in its cache."""
    return _first_cause(error.__cause__) if error.__cause__ and not _status(error) else error


def _explain(error: BaseException) -> str:
    if not (status := _status(error)):
        return f"the transfer failed ({type(error).__name__}: {error})."
    return f"it answered {status} {responses.get(status, '')}. {_ADVICE.get(status, 'Try again later.')}"
