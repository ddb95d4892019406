"""Pictures in prompts. One is kept as a reference, and is read only when its pixels are needed.

In a message, a picture's place is held by its text, such as "[picture 3fa2c1d4e5f60718]", and the
picture itself is in the message's `images`. So whatever compares, logs or hashes text is right
about pictures too.
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from kit.types import KitError, Message

MAX_PIXELS = 120_000_000
MAX_BYTES = 128 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
PLACE = "<image>"  # where a picture that comes from elsewhere goes in a message
_AWAITED = "\ufffc" + PLACE  # the same from a part of a message, which must be filled
SHOWN = "[picture] "  # in text for a person to read
_TEXT = re.compile(r"(\[picture [0-9a-f]{16}\])")


class Picture(str):
    """Its text is a hash of its `source`: a path, the bytes of a file, or a PIL image."""

    source: Any
    name: str
    pixels: str  # a hash that copies share, whatever their format and metadata

    @classmethod
    def of(cls, source: Any, name: str = "A picture") -> Picture:
        """Read a picture once, so that one which is missing or damaged is named now."""
        if isinstance(source, Picture):
            return source
        if isinstance(source, str) and source.startswith("data:"):
            with suppress(ValueError):
                source = base64.b64decode(source.partition(",")[2])
        elif isinstance(source, str | os.PathLike):
            name, source = os.fspath(source), Path(source).expanduser().absolute()
        small = _upright(source, name, 256)
        if isinstance(source, Image.Image):
            shown = source.size, source.getexif().get(0x0112)  # the orientation
            data = repr(shown).encode() + source.convert("RGBA").tobytes() + small.tobytes()
        else:
            data = source.read_bytes() if isinstance(source, Path) else source
        picture = cls(f"[picture {_digest(data)}]")
        picture.source, picture.name = source, name
        picture.pixels = _digest(repr(small.size).encode() + small.tobytes())
        return picture

    @property
    def digest(self) -> str:
        return self[-17:-1]

    def __deepcopy__(self, memo: object) -> Picture:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A picture that is sent to another machine takes its file along."""
        is_file = isinstance(self.source, Path)
        return vars(self) | ({"source": self.source.read_bytes()} if is_file else {})

    def open(self, edge: int | None = None) -> Image.Image:
        """Return it upright and in RGB, shrunk if a side is longer than `edge`."""
        image = _upright(self.source, self.name, edge)
        if edge:
            image.thumbnail((edge, edge), Image.Resampling.LANCZOS)
        return image


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _upright(source: Any, name: str, edge: int | None) -> Image.Image:
    """Return a new image. A JPEG is decoded at a smaller scale if `edge` allows."""
    try:
        if isinstance(source, Image.Image):
            return _in_rgb(source, name)
        if isinstance(source, Path) and source.stat().st_size > MAX_BYTES:
            raise KitError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for a picture.")
        file = source if isinstance(source, Path) else io.BytesIO(source)
        with Image.open(file, formats=FORMATS) as image:
            _check_size(image, name)
            image.draft(None, (2 * edge, 2 * edge) if edge else None)
            return _in_rgb(image, name)
    except FileNotFoundError:
        raise KitError(f"There is no picture {name} (looked for {source}).") from None
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except (OSError, ValueError, TypeError, SyntaxError):
        raise KitError(
            f"{name} is damaged, or isn't a picture. Save it again as JPEG or PNG, or remove it."
        ) from None


def _too_large(name: str) -> KitError:
    return KitError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it.")


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)


def _in_rgb(image: Image.Image, name: str) -> Image.Image:
    _check_size(image, name)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pictures_in(prompt: str | Sequence[Message]) -> list[Picture]:
    messages = [] if isinstance(prompt, str) else prompt
    return [picture for message in messages for picture in message.get("images", ())]


def joined(message: Message) -> Message:
    """Return a message whose content may be a list of parts, as in TRL, in the kit's form."""
    content, given = message.get("content"), message.get("images") or ()
    if isinstance(content, str) and all(isinstance(p, Picture) and p in content for p in given):
        return message
    if not isinstance(content, list | str):
        return message
    texts, pictures = [], []
    for part in [{"text": content}] if isinstance(content, str) else content:
        kind = part.get("type") or "text" if isinstance(part, Mapping) else type(part).__name__
        if kind == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind not in ("image", "image_url"):
            raise KitError(
                f"A message has a part of the type `{kind}`, but the kit trains on text and "
                "pictures only. Take such parts out, or describe them in words."
            )
        elif (source := source_in(part)) is None:
            texts.append(_AWAITED)
        else:
            pictures.append(_own(source))
            texts.append(pictures[-1])
    whole = {**message, "content": "".join(texts), "images": pictures}
    (whole,) = placed([whole], map(_own, given))
    return {key: value for key, value in whole.items() if key != "images" or value}


def source_in(part: Mapping[str, Any]) -> Any:
    """Return the picture of a message's part, under any of the usual keys."""
    values = (part.get(key) for key in ("image", "image_url", "path", "url"))
    source = next((value for value in values if value is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _own(source: Any) -> Picture:
    """An environment may go on drawing on the image that it has shown."""
    return Picture.of(source.copy() if isinstance(source, Image.Image) else source)


def placed(messages: Sequence[Message], pictures: Iterable[Picture]) -> list[Message]:
    """Put pictures where the messages mark their places, or else before the user's first words."""
    found, pictures = [dict(message) for message in messages], list(pictures)
    places = sum((message["content"] or "").count(PLACE) for message in found)
    loose = [p for p in pictures if not any(p in (m["content"] or "") for m in found)]
    if loose and places not in (0, len(loose)):
        raise KitError(f"A prompt has {places} place(s) for pictures, but {len(loose)} picture(s).")
    if loose and not places:
        user = next((message for message in found if message["role"] == "user"), found[-1])
        user["content"] = PLACE * len(loose) + user["content"]
    for picture in loose:
        message = next(message for message in found if PLACE in message["content"])
        message["content"] = re.sub(f"{_AWAITED}|{PLACE}", picture, message["content"], count=1)
    for message in found if pictures else ():
        known = {picture: picture for picture in [*pictures, *message.pop("images", ())]}
        if own := [known[text] for text in _TEXT.findall(message["content"]) if text in known]:
            message["images"] = own
    return found


def check_filled(messages: Sequence[Message], where: str = "A prompt") -> None:
    if any(_AWAITED in str(message.get("content")) for message in messages):
        raise KitError(f"{where} has a part of the type `image`, and no picture to put there.")


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Return a message's content as the parts that a chat template takes."""
    known = {picture: picture for picture in message.get("images", ())}
    return [
        {"type": "image", "image": known[text]} if text in known else {"type": "text", "text": text}
        for text in filter(None, _TEXT.split(message["content"]))
    ] or [{"type": "text", "text": ""}]


def to_send(message: Message) -> Message:
    """Return a message as JSON that holds its pictures."""
    if not message.get("images"):
        return message
    parts = [
        part | {"image": data_url(part["image"].open(2048))} if "image" in part else part
        for part in parts_of(message)
    ]
    return {"role": message["role"], "content": parts}


def received(message: Message) -> Message:
    """Read a message from another machine, which may not name a file on this one."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    sources = [source_in(part) for part in parts if isinstance(part, Mapping)]
    for source in filter(None, [*sources, *(message.get("images") or ())]):
        if not str(source).startswith("data:"):
            raise KitError(
                f"A server named the picture {str(source)[:80]}. It must send data URLs."
            )
    return joined(message)


def data_url(image: Image.Image, format: str = "png") -> str:
    """Return an image's pixels, and none of its file's metadata, such as where it was taken."""
    Image.frombytes("RGB", image.size, image.tobytes()).save(file := io.BytesIO(), format)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"


def without_pictures(text: str, stand_in: str = "") -> str:
    return _TEXT.sub(stand_in, text)


def as_svg(pictures: Sequence[Picture], edge: int = 256) -> str | None:
    """Return small copies side by side."""
    tags, width, height = [], 0, 0
    for picture in pictures[:4]:
        image = picture.open(edge)
        w, h = (side * edge // max(image.size) for side in image.size)
        address = data_url(image, "jpeg")
        tags.append(f'<image x="{width}" width="{w}" height="{h}" href="{address}"/>')
        width, height = width + w + 8, max(height, h)
    size = f'width="{width - 8}" height="{height}" viewBox="0 0 {width - 8} {height}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(tags)}</svg>' if tags else None
