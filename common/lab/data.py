"""Real weights and real text, the same for every reader."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
    with _quiet():
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        folder = _model_folder()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        return model.eval(), AutoTokenizer.from_pretrained(folder)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers imports whichever optional packages it finds, and some complain."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _model_folder() -> str:
    import huggingface_hub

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
