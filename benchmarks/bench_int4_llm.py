"""SmolLM2-135M-Instruct in four bits: size, perplexity and tokens a second."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import report
from common import int4, lab

LENGTH = 256  # tokens in a passage
CALIBRATION_PASSAGES = 32
TEST_PASSAGES = 16
NEW_TOKENS = 64
ROUNDS = 3


def passages(tokenizer: Any, text: str, count: int) -> Tensor:
    """Token ids ``(count, LENGTH)``, evenly spread over `text`."""
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = ids.unfold(0, LENGTH, LENGTH)
    return rows[:: len(rows) // count][:count]


def perplexity(model: Any, rows: Tensor) -> float:
    losses = [model(row[None], labels=row[None]).loss for row in rows]
    return float(torch.stack(losses).mean().exp())


def in_bf16(model: Any) -> Any:
    """A copy with bf16 parameters. `model.bfloat16()` would round its buffers too."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def linear_layers(model: Any) -> dict[str, Any]:
    kinds = nn.Linear, int4.Linear
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds)}


def megabytes_a_token(model: Any) -> float:
    states = (layer.state_dict() for layer in linear_layers(model).values())
    return sum(tensor.nbytes for state in states for tensor in state.values()) / 1e6


def file_megabytes(model: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        int4.save(in_bf16(model), path)
        return path.stat().st_size / 1e6


def quality(model: Any, tokenizer: Any) -> tuple[str, Any]:
    """The table of sizes and perplexities, and the GPTQ model in groups of 128."""
    text = lab.sample_text()
    cut = len(text) * 3 // 4
    calibration = passages(tokenizer, text[:cut], CALIBRATION_PASSAGES)
    other = "\n\n".join(topics[name] for name in sorted(topics))
    tests = [passages(tokenizer, t, TEST_PASSAGES) for t in (text[cut:], other)]

    def row(name: str, model: Any, seconds: str) -> list[str]:
        sizes = file_megabytes(model), megabytes_a_token(model)
        scores = [f"{perplexity(model, rows):.2f}" for rows in tests]
        return [name, *(f"{size:.0f}" for size in sizes), *scores, seconds]

    rows = [row("bf16", in_bf16(model), "")]
    for group in 64, 128:
        for name, tokens in ("nearest", None), ("GPTQ", calibration):
            start = time.perf_counter()
            small = int4.quantize_model(model, tokens, group_size=group, progress=False)
            seconds = f"{time.perf_counter() - start:.1f}"
            rows.append(row(f"{name}, groups of {group}", small, seconds))
    header = ["weights", "file, MB", "MB a token", "perplexity, held out"]
    return report.table([*header, "other text", "seconds to make"], rows), small


class Free(nn.Module):
    """Stands in for a linear layer, and does no work."""

    def __init__(self, out_features: int) -> None:
        super().__init__()
        self.zeros = {
            2: torch.zeros(1, out_features),
            3: torch.zeros(1, 1, out_features),
        }

    def forward(self, inputs: Tensor) -> Tensor:
        return self.zeros[inputs.ndim]


def without_products(model: Any) -> Any:
    model = copy.deepcopy(model)
    for name, layer in linear_layers(model).items():
        model.set_submodule(name, Free(layer.out_features))
    return model


def loops(model: Any, first: int) -> list[Callable[[], Any]]:
    """Two ways to write `NEW_TOKENS` tokens after the token `first`."""
    model.generation_config.eos_token_id = None
    decoder, prompt = int4.Decoder(model), torch.tensor([[first]])
    return [
        lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS)[0, 1:],
        lambda: list(decoder.generate([first], NEW_TOKENS)),
    ]


def seconds_a_token(loop: Callable[[], Any]) -> float:
    start = time.perf_counter()
    count = len(loop())
    return (time.perf_counter() - start) / count


def speed(model: Any, small: Any, first: int) -> tuple[str, list[float]]:
    """The table of speeds, and int4's gain over the faster float model in each loop."""
    models = {"f32": model, "bf16": in_bf16(model), "int4": small}
    models["no products"] = without_products(small)
    every = [loop for each in models.values() for loop in loops(each, first)]
    # They take turns, so that a busy moment spoils one round. The first one compiles.
    _, *rounds = [[seconds_a_token(loop) for loop in every] for _ in range(1 + ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    times = dict(
        zip(models, zip(medians[::2], medians[1::2], strict=True), strict=True)
    )

    gains = [min(times["f32"][i], times["bf16"][i]) / times["int4"][i] for i in (0, 1)]
    rows = [
        [name, *(f"{1 / t:,.0f} ({1e3 * t:.1f} ms)" for t in pair)]
        for name, pair in times.items()
    ]
    rows.append(["int4 over the faster float", *(f"{g:.2f} times" for g in gains)])
    return report.table(["tokens a second", "`generate`", "`Decoder`"], rows), gains


@torch.no_grad()
def main() -> None:
    model, tokenizer = lab.smollm2()
    quality_table, small = quality(model, tokenizer)
    speed_table, gains = speed(model, small, tokenizer("The").input_ids[0])
    report.write(
        "int4_llm",
        f"In four bits, SmolLM2-135M-Instruct writes **{gains[1]:.1f} times** as fast "
        "as the faster of its f32 and bf16 forms when all three run in `int4.Decoder`, "
        f"and {gains[0]:.1f} times as fast when all run in transformers' `generate`.",
        speed_table,
        f"Each loop writes {NEW_TOKENS} tokens greedily after a prompt of one, and "
        f"each time is the median of {ROUNDS} rounds. The float models multiply with "
        "PyTorch's `linear`. The int4 model is GPTQ in groups of 128, with f32 "
        'activations. In "no products" every linear layer returns stored zeros, which '
        "leaves the loop's own cost.",
        quality_table,
        "Every linear layer is quantised, the output head too. A file also holds the "
        "embedding in bf16, of which a token reads one row. GPTQ is calibrated on "
        f"{CALIBRATION_PASSAGES * LENGTH:,} tokens from the first three quarters of "
        "the docstrings of `torch.nn`. Lower perplexity is better, and each is taken "
        f"over {TEST_PASSAGES} passages of {LENGTH} tokens. The held-out ones come "
        "from the last quarter, which shares its style and some stock sentences with "
        "the rest. The other text is Python's language reference.",
        report.machine("torch", "transformers", "numba")
        + f" Every model was allowed {torch.get_num_threads()} threads.",
    )


if __name__ == "__main__":
    main()
