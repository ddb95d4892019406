"""Pictures as a model's input: the tokens that stand for one, and its features, computed once."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.model.tree import Tokens
from kit.pictures import Picture
from kit.types import KitError

CACHE_BYTES = 2**30
_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # 1 at a picture's tokens


class Patch(int):
    """A token that stands for row `index` of a picture's features. The model's own for it is `id`.

    Its value is below 0 and comes from the picture, so two pictures never share a prefix.
    """

    picture: Picture
    index: int
    id: int


class AsGiven(Picture):
    """A TRL script's picture, which goes to the processor as it is."""

    @property
    def digest(self) -> str:
        return super().digest[::-1]  # or it would share features with its shrunken self

    def open(self, edge: int | None = None) -> Any:
        return self.source


def plain(tokens: Iterable[int]) -> list[int]:
    """Return the ids that the tokenizer has for some tokens."""
    return [token.id if isinstance(token, Patch) else token for token in tokens]


def pictures_of(tokens: Tokens) -> list[Picture]:
    return [token.picture for token in tokens if isinstance(token, Patch) and token.index == 0]


def has_pictures(sequences: Iterable[Tokens]) -> bool:
    return any(min(tokens) < 0 for tokens in sequences)


@dataclass(frozen=True)
class _Encoded:
    features: dict[str, Any]  # the fields of what the model's `get_image_features` returned
    inputs: dict[str, Tensor]  # the processor's other outputs, such as the shape of the grid

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in tree_leaves([self.features, self.inputs]))


class _Computed(Exception):
    """Ends a forward pass once the features are known."""


class Vision:
    """A model's processor and vision tower. Pictures are first shrunk to `edge`."""

    def __init__(self, model: Any, processor: Any, edge: int | None = None) -> None:
        self.processor, self.edge = processor, edge
        self.id: int = model.config.image_token_id
        self._backbone, language = model.base_model, {*model.get_decoder().parameters()}
        outside = (name for name, p in self._backbone.named_parameters() if p not in language)
        self.is_frozen = not any(".lora_" in name for name in outside)
        self._texts: dict[tuple[int, int], str] = {}  # by a picture's size
        self._sizes: dict[str, tuple[int, int]] = {}  # by a picture's digest, as the cache is
        self._cache: OrderedDict[str, _Encoded] = OrderedDict()
        self._cached_bytes = 0
        self.encoded, self.seconds = 0, 0.0  # how many pictures so far, and how long they took

    @classmethod
    def of(cls, model: Any, processor: Any, edge: int | None = None) -> Vision | None:
        """Return None unless the model takes a picture as tokens in its prompt."""
        has_tower = hasattr(model.base_model, "get_image_features")
        has_token = hasattr(model.config, "image_token_id") and hasattr(processor, "image_token")
        return cls(model, processor, edge) if has_tower and has_token else None

    def _processed(self, image: Any) -> Any:
        text = [self.processor.image_token]
        return self.processor(text=text, images=[[image]], return_tensors="pt")

    def _text(self, picture: Picture) -> str:
        """Return what the processor writes in place of a picture, which depends on its size."""
        if picture.digest not in self._sizes:
            image, processor = picture.open(self.edge), self.processor
            if image.size not in self._texts:
                (ids,) = processor(
                    text=[processor.image_token], images=[[image]], add_special_tokens=False
                )["input_ids"]
                self._texts[image.size] = processor.tokenizer.decode(ids)
            self._sizes[picture.digest] = image.size
        return self._texts[self._sizes[picture.digest]]

    def encode(self, text: str, pictures: Sequence[Picture]) -> Tokens:
        """Return the tokens of a prompt in which a chat template has marked these pictures."""
        first, *rest = text.split(self.processor.image_token)
        if len(rest) != len(pictures):
            raise KitError(
                f"A prompt has {len(pictures)} picture(s), but with the chat template it has "
                f"{self.processor.image_token} {len(rest)} time(s). Take that out of its text, and "
                "put pictures only in the user's messages."
            )
        text = first + "".join(self._text(p) + r for p, r in zip(pictures, rest, strict=True))
        return self.keyed(self._ids(text), pictures)

    def _ids(self, text: str) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=False))

    def keyed(self, ids: Sequence[int], pictures: Sequence[Picture]) -> Tokens:
        """Put the patches of pictures in place of the model's tokens for them."""
        patches = []
        for picture in pictures:
            start = int(picture.digest, 16) << 32
            for index in range(self._ids(self._text(picture)).count(self.id)):
                patches.append(patch := Patch(-1 - start - index))
                patch.picture, patch.index, patch.id = picture, index, self.id
        waiting = iter(patches)
        return tuple(next(waiting, token) if token == self.id else token for token in ids)

    def embedded(self, tokens: Sequence[int], embeddings: Tensor) -> Tensor:
        """Return the embeddings of some tokens, with each patch's features in its place."""
        patches = {at: token for at, token in enumerate(tokens) if isinstance(token, Patch)}
        rows: dict[Picture, Tensor] = {}
        for patch in patches.values():
            if patch.picture not in rows:
                parts = tree_leaves(self._encoded(patch.picture).features["pooler_output"])
                rows[patch.picture] = torch.cat([part.flatten(0, -2) for part in parts])
        features = torch.stack([rows[patch.picture][patch.index] for patch in patches.values()])
        at = torch.tensor([*patches]).to(embeddings.device)
        return embeddings.index_copy(0, at, features.to(embeddings))

    @contextmanager
    def inputs(self, sequences: Sequence[Tokens], patches: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yield the arguments with which the model's own forward takes a batch's pictures.

        `patches` is 1 at their tokens. Meanwhile, the model is given their features ready-made.
        """
        pictures = [picture for tokens in sequences for picture in pictures_of(tokens)]
        known = {picture: self._encoded(picture) for picture in dict.fromkeys(pictures)}
        encoded = [known[picture] for picture in pictures]
        first, device = encoded[0], patches.device
        features = {
            name: _joined([one.features[name] for one in encoded], name == "pooler_output")
            for name in first.features
        }
        output = SimpleNamespace(**tree_map_only(Tensor, lambda x: x.to(device), features))
        inputs = {
            name: patches if name in _TYPE_IDS else torch.cat([e.inputs[name] for e in encoded])
            for name in first.inputs
        }
        with self._features_from(lambda *_, **__: output):
            unused = {"pixel_values": torch.zeros(1)}
            yield {name: value.to(device) for name, value in (inputs | unused).items()}

    @contextmanager
    def _features_from(self, function: Callable[..., Any]) -> Iterator[None]:
        self._backbone.get_image_features = function
        try:
            yield
        finally:
            del self._backbone.get_image_features

    def _encoded(self, picture: Picture) -> _Encoded:
        """Features are kept, unless LoRA is on the vision tower."""
        if not self.is_frozen:
            return self._encode(picture)
        if picture.digest not in self._cache:
            with torch.no_grad():
                encoded = self._cache[picture.digest] = self._encode(picture)
            self._cached_bytes += encoded.size
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].size
        self._cache.move_to_end(picture.digest)
        return self._cache[picture.digest]

    def _encode(self, picture: Picture) -> _Encoded:
        """Only the model's forward knows which of the processor's outputs its tower takes."""
        inputs, real = self._processed(picture.open(self.edge)), self._backbone.get_image_features
        found, began = [], time.monotonic()

        def noted(*args: Any, **kwargs: Any) -> None:
            found.append(real(*args, **kwargs))
            raise _Computed

        device, dtype = self._backbone.device, self._backbone.get_input_embeddings().weight.dtype
        with self._features_from(noted), suppress(_Computed):
            self._backbone(**type(inputs)({**inputs}).to(device, dtype), use_cache=False)
        self.encoded, self.seconds = self.encoded + 1, self.seconds + time.monotonic() - began
        unused = ("last_hidden_state", "hidden_states", "attentions")
        fields = vars(found[0]).items()
        features = {name: x for name, x in fields if name not in unused and x is not None}
        others = ("input_ids", "attention_mask", "pixel_values", "pixel_attention_mask")
        return _Encoded(
            tree_map_only(Tensor, Tensor.cpu, features),
            {name: value for name, value in inputs.items() if name not in others},
        )


def _joined(parts: Sequence[Any], by_picture: bool) -> Any:
    """Join the outputs of single pictures. A list has an item for each picture, or each layer."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    if by_picture:
        return [item for part in parts for item in part]
    return [torch.cat(layer) for layer in zip(*parts, strict=True)]
