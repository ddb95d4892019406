"""A tokenizer as GGUF describes it."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from gguf import GGUFWriter, TokenType

if TYPE_CHECKING:
    from kit.model.renderer import Renderer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its own code for each way of splitting text into words, and a file gives its name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}", "ByteLevel"): "qwen2",
    (_WORDS % r"\p{N}{1,3}", "ByteLevel"): "llama-bpe",
}
_SENTENCEPIECE = "default"


def splitter_of(tokenizer: Any) -> str | None:
    """Return llama.cpp's name for how a tokenizer splits text, or None if it isn't known here."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    if described["model"]["type"] != "BPE":
        return None
    if described["model"]["byte_fallback"]:
        return _SENTENCEPIECE
    first = described["pre_tokenizer"] or {"type": ""}
    steps = first.get("pretokenizers", [first])
    return _SPLITTERS.get(tuple(s.get("pattern", {}).get("Regex", s["type"]) for s in steps))


def add_vocabulary(writer: GGUFWriter, renderer: Renderer, size: int) -> None:
    """Write the tokens of a model whose embedding has `size` rows."""
    tokenizer, splitter = renderer.tokenizer, splitter_of(renderer.tokenizer)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]

    if splitter == _SENTENCEPIECE:
        # It joins the pair that makes the token of highest score, where BPE takes the first merge.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(
            tokenizer.tokenize(f"{known[renderer.end]}a")[1].startswith("▁")
        )
        for index, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                kinds[index] = TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges([" ".join(pair) for pair in merges])

    for index in tokenizer.added_tokens_decoder.keys() & range(size):
        # llama.cpp leaves control tokens out of a reply, and shows the others.
        is_shown = index not in renderer.stop and renderer.decode((index, renderer.end))
        kinds[index] = TokenType.USER_DEFINED if is_shown else TokenType.CONTROL
        if splitter == _SENTENCEPIECE and is_shown:
            tokens[index] = tokens[index].replace("▁", " ")

    writer.add_tokenizer_pre(str(splitter))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_eos_token_id(renderer.end)
    other_ends = (writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(other_ends, sorted(renderer.stop - {renderer.end}), strict=False):
        add(index)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    # As in training, a prompt has only the tokens that the chat template writes.
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)
