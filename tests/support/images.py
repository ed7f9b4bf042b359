import base64
import hashlib
import struct
import zlib

from suites.case_sets import store_uploaded_images


def build_png(shade=0, width=1, height=1):
    """Build a valid grey PNG. Each `shade` from 0 to 255 gives other content."""

    def build_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + bytes([shade]) * width) * height)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(build_chunk, (header, pixels, b"IEND")))


def build_data_url(content, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def build_image_part(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


PNG = build_png()
PNG_URL = build_data_url(PNG)
PNG_DIGEST = hashlib.sha256(PNG).hexdigest()
PNG_REFERENCE = f"image-sha256:{PNG_DIGEST}"


def store_png():
    store_uploaded_images(contents=[PNG], digests=[])
    return [PNG_DIGEST]
