"""Lines of text as a model's inputs, through the tokenizer that was saved with it.

Each line that is not blank is one sample, without the space round it. A line with more tokens than
the model has positions is cut, and a batch is padded on the right, with an attention mask.
The file is UTF-8 or UTF-16.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..runtime.binding import signature_of
from ..runtime.call import Call
from ..runtime.locations import tokenizer_folder
from ..settings import Limits
from .arguments import Prepared
from .files import UNTRUSTED, FileFault, check_unpacked
from .folders.members import read_json
from .folders.pretrained import using_transformers
from .lazy import LazyBatches
from .tolerances import BYTES_A_TEXT_BYTE, TEXT_BATCH_LINES

_TABLE_SUFFIXES = (".csv", ".tsv")
_RECORD_SUFFIXES = (".json", ".jsonl")


def is_text_for(path: Path, model: nn.Module, folder: Path | None) -> bool:
    """Return whether a file of no known format is lines of text, and not a table of numbers.

    It is, if the model's `folder` has a tokenizer, or if the model takes `input_ids` and the file
    has words.
    """
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return False
    if folder is not None and tokenizer_folder(folder):
        return True
    with path.open("rb") as file:
        has_words = any(word.isalpha() for word in file.read(4096).split())
    return has_words and signature_of(model).first == "input_ids"


def text_inputs(
    path: Path,
    model: nn.Module,
    folder: Path | None,
    batch_size: int | None,
    limits: Limits,
    *,
    trust: bool,
) -> Prepared:
    """Return the batches of tokens for a file's lines, with notes. `folder` is the model's."""
    home = tokenizer_folder(folder) if folder else None
    if home is None:
        raise FileFault(
            "is text, and the model came without a tokenizer; pass a folder that has both from "
            "save_pretrained, or save the tokenizer's output with torch.save"
        )
    lines = _lines(path, limits)
    with using_transformers("is text, but the model's tokenizer cannot be run"):
        tokenizer = _tokenizer(home, limits, trust)
        positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        most = min(tokenizer.model_max_length, positions or tokenizer.model_max_length)
        lengths = [len(ids) for ids in tokenizer(lines)["input_ids"]]
    if 0 in lengths:
        raise FileFault(f"has a line with no tokens, sample {lengths.index(0)}; remove it")
    cut = sum(length > most for length in lengths)
    notes = ["one sample a line, through the model's tokenizer"]
    if cut:
        notes.append(f"{cut:,} line(s) cut to {most:,} tokens")
    start_token = _decoder_start(model)
    if start_token is not None:
        notes.append("the decoder is given only its start token")
    signature = signature_of(model)
    cutting = {"truncation": True, "max_length": most} if cut else {}

    def batch(start: int, stop: int) -> Call:
        encoded = tokenizer(lines[start:stop], padding=True, return_tensors="pt", **cutting)
        if "input_ids" not in signature.names and signature.first:
            encoded[signature.first] = encoded.pop("input_ids")
        # A wrapper that names no argument hands them all on.
        taken = signature.names or encoded.keys()
        kwargs = {name: value for name, value in encoded.items() if name in taken}
        if start_token is not None:
            kwargs["decoder_input_ids"] = torch.full((stop - start, 1), start_token)
        return Call((), kwargs)

    size = batch_size or TEXT_BATCH_LINES
    if signature.names and "attention_mask" not in signature.names and len(set(lengths)) > 1:
        size = 1
        notes.append("run a line at a time, as the model takes no attention_mask to hide padding")
    return LazyBatches(len(lines), size, batch), notes, None


def _lines(path: Path, limits: Limits) -> list[str]:
    """Return a file's lines, stripped, without the blank ones."""
    if path.suffix.lower() in _RECORD_SUFFIXES:
        raise FileFault("is JSON; save its texts in a .txt file, one sample a line")
    check_unpacked(BYTES_A_TEXT_BYTE * path.stat().st_size, limits)
    content = path.read_bytes()
    try:
        # This tells only the forms of Unicode apart. A guess at a code page would change words.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise FileFault("is not UTF-8 text; save it as that") from None
    lines = [stripped for line in re.split("[\r\n]", text) if (stripped := line.strip())]
    if not lines:
        raise FileFault("has only blank lines; write one sample a line")
    return lines


def _tokenizer(folder: Path, limits: Limits, trust: bool) -> Any:
    """Return the tokenizer in a folder, set to pad on the right."""
    from transformers import AutoTokenizer

    settings = folder / "tokenizer_config.json"
    if not trust and settings.exists() and read_json(settings, limits).get("auto_map"):
        raise FileFault(f"is text, and the model's tokenizer has code of its own; {UNTRUSTED}")
    tokenizer = AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=trust, padding_side="right"
    )
    # Without its vocabulary's file, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise FileFault("is text, but the model's tokenizer lacks its vocabulary; save it again")
    if tokenizer.pad_token is None:  # As GPT-2's. The mask hides whichever token it is.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def _decoder_start(model: nn.Module) -> int | None:
    """Return the token that an encoder-decoder's decoder starts from, or else `None`."""
    config = getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False):
        return None
    if "decoder_input_ids" not in signature_of(model).names:
        return None
    return getattr(config, "decoder_start_token_id", None)
