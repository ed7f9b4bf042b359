"""Images in a case's values, and their conversion to OpenAI-style content parts.

A stored case has `{image: REFERENCE}`, or a content part whose URL is a reference. Before a call,
each reference is replaced with a `DataUrl`. While a prompt is assembled, an image is a marker
between NUL characters, which no case or answer can contain, so text never becomes an image.
"""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NotRequired

import orjson
from pydantic import AfterValidator, Discriminator, Field, Tag
from typing_extensions import TypedDict

from engine.core.spec import Text
from engine.core.template import render_template
from engine.core.text import to_text

REFERENCE_PREFIX = "image-sha256:"
REFERENCE_PATTERN = re.compile(f"{REFERENCE_PREFIX}([0-9a-f]{{64}})")
_MARKER = re.compile(f"\0((?:data:|{REFERENCE_PREFIX})[^\0 ]+) ([^\0]*)\0")
_JSON_MARKER = re.compile(r'"\\u0000([^"\\]+)\\u0000"')
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n.{4}IHDR", re.DOTALL),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBPVP8", re.DOTALL),
}


class TextPart(TypedDict):
    """A text part of a message."""

    type: Annotated[Literal["text"], Field(description="The type of the part.")]
    text: Annotated[Text, Field(description="The text of the part.")]


class ImageUrl(TypedDict):
    """The source of an image."""

    url: Annotated[Text, Field(description="A data URL or, in a local file, a file path.")]
    detail: NotRequired[
        Annotated[Text, Field(description="The resolution that OpenAI reads it at, such as low.")]
    ]


class ImagePart(TypedDict):
    """An image part of a message."""

    type: Annotated[Literal["image_url"], Field(description="The type of the part.")]
    image_url: Annotated[ImageUrl, Field(description="The source of the image.")]


def _join_text_parts(parts: list[Any]) -> Any:
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


_Part = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")],
    Discriminator(lambda v: "<image>" if isinstance(v, dict) and "image_url" in v else "<text>"),
]
# After validation, it is a list only if it has an image.
Content = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[list[_Part], Tag("<parts>")],
    Discriminator(lambda value: "<parts>" if isinstance(value, list) else "<text>"),
    AfterValidator(lambda value: value if isinstance(value, str) else _join_text_parts(value)),
]


class DataUrl(str):
    """A loaded image. The type distinguishes it from text that resembles a data URL."""

    __slots__ = ()


def detect_media_type(content: bytes) -> str | None:
    """Return the media type of a PNG, JPEG, GIF or WebP image, or None for other content."""
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(content)), None)


def to_data_url(content: bytes) -> DataUrl:
    return DataUrl(f"data:{detect_media_type(content)};base64,{base64.b64encode(content).decode()}")


def get_image_source(value: Any) -> str | None:
    """Return the path, URL or reference in `{image: SOURCE}` or in an image part, else None."""
    if not isinstance(value, dict):
        return value if isinstance(value, DataUrl) else None
    if value.get("type") in ("image_url", "input_image"):
        source = value.get("image_url")
        source = source.get("url") if isinstance(source, dict) else source
    else:
        source = value.get("image") if len(value) == 1 else None
    return source if isinstance(source, str) else None


def replace_image_source(image: dict[str, Any], source: str) -> dict[str, Any]:
    if "type" not in image:
        return {"image": source}
    is_nested = isinstance(image["image_url"], dict)
    return image | {"image_url": image["image_url"] | {"url": source} if is_nested else source}


def map_images(value: Any, transform: Callable[[Any, str], Any]) -> Any:
    """Replace each stored or loaded image in `value` with `transform(image, source)`."""
    source = get_image_source(value)
    if source and (isinstance(source, DataUrl) or REFERENCE_PATTERN.fullmatch(source)):
        return transform(value, source)
    if isinstance(value, dict):
        return {key: map_images(item, transform) for key, item in value.items()}
    return [map_images(item, transform) for item in value] if isinstance(value, list) else value


def list_images(value: Any) -> list[str]:
    """Return the reference or data URL of each image in `value`."""
    sources: list[str] = []
    if may_have_image(value):
        map_images(value, lambda _, source: sources.append(source))
    return sources


def may_have_image(value: Any) -> bool:
    """Return False if `value` has no image. It is much faster than a traversal in Python."""
    if type(value) is str or not isinstance(value, (dict, list)):
        return isinstance(value, DataUrl)
    try:
        return b"image" in orjson.dumps(value)
    except orjson.JSONEncodeError:
        return True


def insert_data_urls(value: Any, data_urls: Mapping[str, DataUrl]) -> Any:
    """Replace `{image: REFERENCE}` with its data URL. A content part stays a part."""
    return map_images(
        value,
        lambda image, source: (
            replace_image_source(image, data_urls[source]) if "type" in image else data_urls[source]
        ),
    )


def to_marked_text(value: Any) -> str:
    """Return `value` as text, with a marker for each image."""
    if type(value) is str:
        return value
    if not list_images(value):
        return to_text(value)
    marked = map_images(value, _build_marker)
    items = [
        item.get("text") if _is_text_part(item) else item
        for item in (marked if isinstance(marked, list) else [marked])
    ]
    if all(isinstance(item, str) for item in items):
        return "\n".join(items).replace("\n\0", "\0").replace("\0\n", "\0")
    return _JSON_MARKER.sub("\0\\1\0", to_text(marked))


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "input_text")


def _build_marker(image: Any, source: str) -> str:
    options = image.get("image_url") if isinstance(image, dict) else None
    detail = options.get("detail") if isinstance(options, dict) else None
    return f"\0{source} {detail if isinstance(detail, str) and detail.isalpha() else ''}\0"


def mark_images(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return `variables` with each value that has an image as marked text."""
    return {
        name: value if type(value) is str or not list_images(value) else to_marked_text(value)
        for name, value in variables.items()
    }


def to_content(marked_text: str) -> Any:
    """Return the `Content` for `marked_text`: the text itself, or parts if it has an image."""
    if "\0" not in marked_text or len(pieces := _MARKER.split(marked_text)) == 1:
        return marked_text
    parts: list[TextPart | ImagePart] = []
    for index in range(0, len(pieces), 3):
        text, *image = pieces[index : index + 3]
        # Some providers reject a blank text part.
        if text.strip():
            parts.append({"type": "text", "text": text})
        if image:
            source, detail = image
            url: ImageUrl = {"url": DataUrl(source) if source.startswith("data:") else source}
            if detail:
                url["detail"] = detail
            parts.append({"type": "image_url", "image_url": url})
    return parts


def render_content(template: str, variables: Mapping[str, Any]) -> Any:
    """Render `template` as `Content`, with each image as a part where its placeholder stands."""
    text = render_template(template, mark_images(variables))
    return to_content(text) if "\0" in text else text


def replace_markers(marked_text: str) -> str:
    """Return `marked_text` for display, with `[image]` for each image."""
    return _MARKER.sub(" [image] ", marked_text).strip() if "\0" in marked_text else marked_text
