"""Real weights and real text, the same for every reader."""

import inspect
import warnings
from pathlib import Path
from typing import Any

from common.lab.errors import BriefError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelUnavailable(BriefError):
    """The language model is neither on this machine nor within reach."""


def smollm2() -> tuple[Any, Any]:
    """SmolLM2-135M-Instruct in f32 and in eval mode, and its tokenizer.

    The first call downloads 270 MB. Later ones do not touch the network.
    """
    # tqdm warns on import that its notebook widgets are missing. We show no bars.
    warnings.filterwarnings("ignore", "IProgress not found")
    import transformers

    # A progress bar differs from run to run, and nbval would compare it.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    folder = _model_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def _model_folder() -> str:
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    names = ("config.json", "tokenizer.json", "tokenizer_config.json")
    for name in (*names, "model.safetensors"):
        path = huggingface_hub.try_to_load_from_cache(MODEL, name)
        if not isinstance(path, str):
            try:
                path = huggingface_hub.hf_hub_download(MODEL, name)
            except Exception as error:
                raise ModelUnavailable(
                    f"This lab needs {MODEL} (270 MB), but downloading it from "
                    f"huggingface.co failed with {type(error).__name__}: "
                    "check the network and run this cell again."
                ) from error
    return str(Path(str(path)).parent)


def sample_text() -> str:
    """Technical English that needs no download: the docstrings of `torch.nn`."""
    from torch import nn

    classes = (getattr(nn, name) for name in sorted(nn.modules.__all__))
    return "\n\n".join(inspect.cleandoc(c.__doc__) for c in classes if c.__doc__)
