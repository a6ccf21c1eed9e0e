"""Hugging Face folders in and out, without the whole model ever standing on one rank."""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open

from common import UserError, ranks, storage

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

EXPORT_FILE_BYTES = 5 * 10**9


def load_tokenizer(folder: Path, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.init_kwargs.pop("auto_map", None)  # An export must not point to remote code that it lacks.
        if chat_template is not None:
            tokenizer.chat_template = Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer or the chat template: {error}") from error
    return tokenizer


def empty_model(folder: Path, config: PreTrainedConfig) -> Any:
    """The folder's fp32 model with its weights on the meta device, once the files are known to hold exactly those."""
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM, GenerationConfig

    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()  # Building on the meta device unties them.
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)

    try:
        names = (name for file in _weight_files(folder) for name in safe_open(file, "pt").offset_keys())
        stored = {name for name in names if not name.endswith("inv_freq")}
    except SafetensorError as error:
        raise UserError(f"a safetensors file in {folder} is damaged: {error}") from error
    if odd := sorted((dict(model.named_parameters()).keys() - stored) | (stored - model.state_dict().keys())):
        raise UserError(f"the safetensors files in {folder} do not match config.json: {odd[:3]} are on one side only")
    return model


def read_weights(model: PreTrainedModel, folder: Path) -> None:
    """Fill a sharded model in place. Collective; each rank reads only its own slices."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    with torch.no_grad():
        dcp.load(dict(model.named_parameters()), storage_reader=reader, process_group=ranks.patient_group())


def fingerprint(folder: Path) -> str:
    """Tells one set of weights from another wherever it is stored, from the last megabyte of each file."""
    digest = hashlib.sha256()
    for path in _weight_files(folder):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**20))
            digest.update(file.read())
    return digest.hexdigest()[:16]


def export(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype, folder: Path) -> None:
    """Write a folder for `from_pretrained`. Collective; rank 0 holds one file's worth of weights at a time."""
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    partial, outdated = folder.with_suffix(".partial"), folder.with_suffix(".outdated")
    weights: dict[str, Any] = dict(model.named_parameters())  # A tied weight appears once, as the format wants.
    shapes = {key: torch.empty(weight.shape, dtype=dtype, device="meta") for key, weight in weights.items()}
    plan = split_torch_state_dict_into_shards(shapes, max_shard_size=EXPORT_FILE_BYTES)

    @storage.writing(folder)
    def describe() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        tokenizer.save_pretrained(partial)
        description = json.loads(model.config.to_json_string()) | {"dtype": str(dtype).removeprefix("torch.")}
        (partial / "config.json").write_text(json.dumps(description, indent=2))
        # Not save_pretrained, which rejects harmless settings that many published models have.
        model.generation_config.to_json_file(partial / "generation_config.json")
        if plan.is_sharded:
            index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    @storage.writing(folder)
    def write(tensors: dict[str, torch.Tensor], filename: str) -> None:
        save_file(tensors, partial / filename, {"format": "pt"})

    @storage.writing(folder)
    def publish() -> None:  # By renaming, so that the name never stands for half a model.
        storage.flush(*partial.iterdir(), partial)
        shutil.rmtree(outdated, ignore_errors=True)
        if folder.exists():
            folder.rename(outdated)
        partial.rename(folder)
        storage.flush(folder.parent)
        shutil.rmtree(outdated, ignore_errors=True)

    ranks.once(describe)
    for filename, keys in plan.filename_to_tensors.items():
        tensors = {}
        for key in keys:
            tensor = whole(weights[key], dtype)
            if ranks.rank() == 0:
                tensors[key] = tensor.cpu().contiguous()
        ranks.once(functools.partial(write, tensors, filename))
    ranks.once(publish)


def whole(weight: Any, dtype: torch.dtype) -> torch.Tensor:
    """Gather one sharded weight on every rank. An offloaded shard goes to the GPU first, where its mesh lives."""
    return weight.detach().to(weight.device_mesh.device_type, dtype).full_tensor()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))  # Not Mistral's consolidated.safetensors, a second copy.
