"""Writes one image in many odd ways, each beside the plain PNG that it must decode to.

exact/ holds the lossless ways. close/ holds those where Pillow and Little CMS give the answer, and
decoders may round differently. refused/ holds files that must be named.
"""

import io
import itertools
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import tifffile
from PIL import Image, ImageCms, ImageOps

ORIENTATION = 0x0112
# Under the perceptual intent, Little CMS also moves the black point.
RELATIVE = ImageCms.Intent.RELATIVE_COLORIMETRIC
D50 = (0.9642, 1.0, 0.8249)


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def tiff(values: np.ndarray, **options: Any) -> bytes:
    out = io.BytesIO()
    tifffile.imwrite(out, values, **options)
    return out.getvalue()


def over_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def fixed(*numbers: float) -> bytes:
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def profile(kind: bytes, space: bytes, connection: bytes, tags: dict[bytes, bytes]) -> bytes:
    tags = {**tags, b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50)}
    table, body = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    head = struct.pack(">I4xI", 128 + len(table) + len(body), 0x02100000) + kind + space + connection
    head += struct.pack(">6H", 2020, 1, 1, 0, 0, 0) + b"acsp" + bytes(28) + fixed(*D50)
    return head.ljust(128, b"\0") + table + body


def profiles() -> dict[str, bytes]:
    def gamma(power: float) -> bytes:
        return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(power * 256))

    adobe = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
    wide: dict[bytes, bytes] = {}
    for letter, primary in zip((b"r", b"g", b"b"), adobe, strict=True):
        wide |= {letter + b"XYZ": b"XYZ \0\0\0\0" + fixed(*primary), letter + b"TRC": gamma(2.2)}
    corners = b""
    for c, m, y, k in itertools.product((0, 1), repeat=4):
        lab = (100 - 20 * c - 25 * m - 5 * y - 40 * k, 30 * m - 15 * c, 35 * y - 20 * c)
        corners += struct.pack(">3H", round(lab[0] * 652.8), (lab[1] + 128) * 256, (lab[2] + 128) * 256)
    line = struct.pack(">2H", 0, 65535)
    press = b"mft2\0\0\0\0\4\3\2\0" + fixed(1, 0, 0, 0, 1, 0, 0, 0, 1) + struct.pack(">2H", 2, 2)
    press += 4 * line + corners + 3 * line
    return {
        "RGB": profile(b"mntr", b"RGB ", b"XYZ ", wide),
        "L": profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": gamma(1.4)}),
        "CMYK": profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": press, b"A2B1": press}),
    }


def lossless(colour: Image.Image) -> dict[str, tuple[bytes, Image.Image]]:
    grey, palette, bits = colour.convert("L"), colour.quantize(200), colour.convert("1")
    few, values = colour.quantize(16), np.asarray(colour)
    alpha = Image.linear_gradient("L").resize(colour.size)
    glass, grey_glass = Image.merge("RGBA", [*colour.split(), alpha]), Image.merge("LA", [grey, alpha])
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ways = {
        "gif": (saved(palette, "GIF"), palette),
        "bmp": (saved(colour, "BMP"), colour),
        "webp": (saved(colour, "WEBP", lossless=True), colour),
        "tiff-lzw": (saved(colour, "TIFF", compression="tiff_lzw"), colour),
        "tiff-tiles": (tiff(values, tile=(32, 32), compression="zlib"), colour),
        "tiff-planes": (tiff(values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), colour),
        "tiff-16": (tiff(values.astype("u2") * 257, byteorder=">", bigtiff=True), colour),
        "tiff-cmyk": (saved(colour.convert("CMYK"), "TIFF"), colour),
        "tiff-white-is-zero": (tiff(255 - np.asarray(grey), photometric="miniswhite"), grey),
        "png-16": (saved(Image.fromarray(np.asarray(grey).astype("u2") * 257), "PNG"), grey),
        "png-4": (saved(few, "PNG", bits=4), few),
        "png-srgb": (saved(colour, "PNG", icc_profile=srgb), colour),
        "webp-alpha": (saved(glass, "WEBP", lossless=True), over_white(glass)),
    }
    for kind, image in itertools.product(("PNG", "TIFF", "BMP"), (grey, palette, bits)):
        ways[f"{kind}-{image.mode}"] = (saved(image, kind), image)
    for kind, image in itertools.product(("PNG", "TIFF"), (glass, grey_glass)):
        ways[f"{kind}-{image.mode}"] = (saved(image, kind), over_white(image))
    for image, key in [
        (palette, bytes(range(200))),
        (grey, grey.getpixel((9, 9))),
        (colour, colour.getpixel((9, 9))),
    ]:
        keyed = saved(image, "PNG", transparency=key)
        ways[f"png-keyed-{image.mode}"] = (keyed, over_white(Image.open(io.BytesIO(keyed))))
    for kind, code in itertools.product(("PNG", "WEBP", "TIFF"), range(1, 9)):
        ways[f"{kind}-turned-{code}"] = turned(colour, kind, code, lossless=True)
    return ways


def turned(colour: Image.Image, kind: str, code: int, **options: Any) -> tuple[bytes, Image.Image]:
    tagged = colour.copy()
    exif = tagged.getexif()
    exif[ORIENTATION] = code
    # pillow-heif turns the orientation into HEIF's own transforms only if it is given bytes.
    return saved(colour, kind, exif=exif.tobytes(), **options), ImageOps.exif_transpose(tagged)


def lossy(colour: Image.Image) -> dict[str, tuple[bytes, Image.Image]]:
    best = {"quality": 98, "subsampling": 0}
    inked = Image.merge(
        "CMYK", [*colour.convert("CMYK").split()[:3], colour.convert("L").point(lambda v: v // 3)]
    )
    files = {
        "jpeg-progressive": saved(colour, "JPEG", progressive=True),
        "jpeg-grey": saved(colour.convert("L"), "JPEG"),
        "jpeg-cmyk": saved(inked, "JPEG", **best),
        "jpeg-with-a-video-behind": saved(colour, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(500),
        "jpeg-mpo": saved(colour, "MPO", save_all=True, append_images=[colour.rotate(90)]),
        "webp": saved(colour, "WEBP"),
        "tiff-jpeg": saved(colour.convert("YCbCr"), "TIFF", compression="jpeg"),
    }
    ways = {name: (file, Image.open(io.BytesIO(file)).convert("RGB")) for name, file in files.items()}
    for code in range(1, 9):
        ways[f"jpeg-turned-{code}"] = turned(colour, "JPEG", code, **best)
    alpha = np.full((*colour.size[::-1], 1), 128, "u1")
    premultiplied = tiff(np.dstack([np.asarray(colour) // 2, alpha]), extrasamples=["assocalpha"])
    ways["tiff-premultiplied"] = (
        premultiplied,
        over_white(Image.fromarray(np.dstack([np.asarray(colour), alpha]))),
    )
    for image in (colour, colour.convert("L"), inked):
        icc = profiles()[image.mode]
        managed = ImageCms.profileToProfile(
            image, io.BytesIO(icc), ImageCms.createProfile("sRGB"), RELATIVE, outputMode="RGB"
        )
        assert managed and np.abs(np.asarray(managed, int) - image.convert("RGB")).mean() > 4
        for kind in ["JPEG", "TIFF"] + ["PNG"] * (image.mode != "CMYK"):
            options = best if kind == "JPEG" else {}
            ways[f"{kind}-profile-{image.mode}"] = (
                saved(image, kind, icc_profile=icc, **options),
                managed,
            )
    return ways


def heif(colour: Image.Image) -> dict[str, tuple[bytes, Image.Image]]:
    """HEIC and AVIF, beside what libheif and libavif decode."""
    glass = Image.merge("RGBA", [*colour.split(), Image.linear_gradient("L").resize(colour.size)])
    files = {
        "heic-tiles": saved(colour.resize((200, 150)), "HEIF", tile_size=64),
        "heic-422": saved(colour, "HEIF", chroma=422),
        "heic-limited": saved(colour, "HEIF", matrix_coefficients=1, full_range_flag=0),
        "avif-limited": saved(colour, "AVIF", range="limited"),
        "avif-444": saved(colour, "AVIF", subsampling="4:4:4"),
    }
    deep = io.BytesIO()
    pillow_heif.from_bytes("RGB;16", colour.size, (np.asarray(colour, "u2") * 257).tobytes()).save(deep)
    files["heic-10-bits"] = deep.getvalue()
    for kind in ("HEIF", "AVIF"):
        files[f"{kind}-alpha"] = saved(glass, kind)
        files[f"{kind}-grey"] = saved(colour.convert("L"), kind)
    ways = {name: (file, over_white(Image.open(io.BytesIO(file)))) for name, file in files.items()}
    full_chroma: dict[str, dict[str, Any]] = {"HEIF": {"chroma": 444}, "AVIF": {"subsampling": "4:4:4"}}
    for kind, options in full_chroma.items():
        for code in range(1, 9):
            ways[f"{kind}-turned-{code}"] = turned(colour, kind, code, quality=95, **options)
        icc, srgb = profiles()["RGB"], ImageCms.createProfile("sRGB")
        managed = ImageCms.profileToProfile(colour, io.BytesIO(icc), srgb, RELATIVE)
        assert managed
        ways[f"{kind}-profile"] = (saved(colour, kind, icc_profile=icc, quality=95, **options), managed)
    return ways


def main(out: Path) -> None:
    pillow_heif.register_heif_opener()
    across, down = np.meshgrid(np.linspace(0, 1, 85), np.linspace(0, 1, 67))
    bands = [40 + 170 * across, 60 + 150 * down, 130 + 70 * np.sin(5 * across + 3 * down)]
    colour = Image.fromarray(np.dstack(bands).astype("u1"))
    for folder, ways in [("exact", lossless(colour)), ("close", lossy(colour) | heif(colour))]:
        (out / folder).mkdir(parents=True)
        for name, (file, twin) in ways.items():
            (out / folder / f"{name}.odd").write_bytes(file)
            twin.convert("RGB").save(out / folder / f"{name}.png", icc_profile=None, exif=b"")
    (out / "refused").mkdir()
    for kind in ("png", "webp", "tiff", "gif", "avif"):
        colour.save(out / "refused" / f"moving.{kind}", save_all=True, append_images=[colour.rotate(90)])
    (out / "refused/raw.nef").write_bytes(tiff(np.asarray(colour), subfiletype=1))
    (out / "refused/hdr.heic").write_bytes(saved(colour, "HEIF", transfer_characteristics=16))
    for name, kind in [("cut.heic", "HEIF"), ("cut.avif", "AVIF")]:
        (out / "refused" / name).write_bytes(saved(colour, kind, quality=95)[:-40])
    noise = Image.fromarray(np.random.default_rng(1).integers(0, 256, (40, 48, 3), "u1"))
    layouts: dict[str, dict[str, Any]] = {
        "plain": {},
        "restarts": {"restart_marker_blocks": 2},
        "scans": {"progressive": True},
    }
    for name, options in layouts.items():
        (out / f"{name}.jpg").write_bytes(saved(noise, "JPEG", **options))
    for name, is_progressive in [("cut.jpg", False), ("cut-progressive.jpg", True)]:
        whole = saved(colour, "JPEG", quality=98, progressive=is_progressive)
        (out / "refused" / name).write_bytes(whole[: len(whole) * 3 // 4])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
