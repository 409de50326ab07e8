"""Download a model into the Hub's cache, so that compute nodes need no network."""

from fnmatch import fnmatch
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from fairl_steps.core.errors import Outage, UserError
from fairl_steps.core.files import read_json_or
from fairl_steps.core.progress import say
from fairl_steps.core.specs import FetchSpec, Pretrained

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def _is_cached(model: Pretrained) -> bool:
    index = read_json_or(model.folder / "model.safetensors.index.json", {"weight_map": {"": "model.safetensors"}})
    return all((model.folder / name).exists() for name in ["config.json", *index["weight_map"].values()])


def run(spec: FetchSpec) -> dict[str, Any]:
    model = spec.model
    try:
        info = HfApi().model_info(model.path, revision=model.revision, timeout=30)
        names = [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]
        weights = (
            "model*.safetensors" if any(fnmatch(name, "model*.safetensors") for name in names) else "pytorch_model*.bin"
        )
        patterns = [*SMALL_FILES, weights, *(["*.py"] if model.trust_remote_code else [])]
        wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
        if not all((model.folder / name).exists() for name in wanted):
            say(f"downloading {model.path}")
            snapshot_download(model.path, revision=model.revision, allow_patterns=wanted)
    except (GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError) as error:
        fix = f"Check the name, accept any terms at https://huggingface.co/{model.path}, and run `hf auth login`."
        raise UserError(f"{spec.where}: the Hub refuses {model.path} ({type(error).__name__}). {fix}") from None
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        if not _is_cached(model):
            raise Outage(f"{spec.where}: {model.path} could not be downloaded ({type(error).__name__}).") from error
        say(f"the Hub did not answer; using the cached copy of {model.path}")
    return {"files": sorted(path.name for path in model.folder.iterdir() if path.is_file())}
