"""From a file's bytes to the pixels that an encoder reads."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from strata import RequestError
from strata.vision.decode import MAX_FILE_BYTES, ImageSource
from strata.vision.processor import MAX_IMAGES, GridProcessor, TileProcessor
from strata.vision.resize import BICUBIC, LANCZOS, resize
from tests.vision.support import noise, saved

PAD = 7
QWEN = GridProcessor(placeholder=PAD, marker="<pad>", side=32, min_tokens=64, max_tokens=4096)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
# A colour in each quarter, large enough for JPEG's blocks to keep them apart.
QUARTERS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [0, 0, 0]]], np.uint8).repeat(32, 0).repeat(48, 1)
sides = st.integers(1, 5000)


def decoded(data):
    return ImageSource(data).decode()


def looks_like(got, wanted):
    return got.shape == wanted.shape and np.abs(got.astype(int) - wanted).mean() < 3


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height, depth=8, colour_type=2, rows=bytes(9)):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def with_chunk(png, added):
    """Right after the header."""
    return png[:33] + added + png[33:]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_and_the_first_frame_of_an_animation(kind):
    frames = {} if kind == "JPEG" else {"save_all": True, "append_images": [Image.fromarray(255 - QUARTERS)]}
    assert looks_like(decoded(saved(QUARTERS, kind, **frames)), QUARTERS)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_image(kind, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    file = saved(QUARTERS, kind, exif=exif)
    assert np.array_equal(decoded(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_exif_turns_the_image_though_another_tag_has_the_wrong_type():
    (exif := Image.Exif()).update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72.0})
    resolution, maker = (struct.pack(">H", ExifTags.Base[name]) for name in ("XResolution", "Make"))
    number_as_maker = exif.tobytes().replace(resolution, maker)
    assert looks_like(decoded(saved(np.rot90(QUARTERS), "JPEG", exif=number_as_maker)), QUARTERS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_broken_exif_is_ignored(kind):
    assert looks_like(decoded(saved(QUARTERS, kind, exif=b"Exif\0\0not a TIFF header")), QUARTERS)


def test_transparency_of_every_kind_lies_over_white():
    wanted = np.array([[[255] * 3, [0] * 3]], np.uint8)
    rgba, keyed = np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8), np.array([[9, 0]], np.uint8)
    palette = Image.fromarray(keyed).convert("P")
    files = [
        saved(rgba, "PNG"),
        saved(rgba, "WEBP", lossless=True),
        saved(rgba[..., 2:], "PNG"),
        saved(palette, "PNG", transparency=9),
        saved(palette, "GIF", transparency=9),
        saved(keyed, "PNG", transparency=9),
        saved(keyed.astype(np.uint16) * 256, "PNG", transparency=9 * 256),
        saved(np.dstack([keyed] * 3), "PNG", transparency=(9, 9, 9)),
    ]
    assert [decoded(file).tolist() for file in files] == [wanted.tolist()] * len(files)
    assert decoded(saved(np.array([[[255, 0, 0, 128]]], np.uint8), "PNG")).tolist() == [[[255, 127, 127]]]


@pytest.mark.parametrize(("depth", "row", "grey"), [(2, b"\x60", 170), (4, b"\x12", 34)])
def test_the_transparent_grey_of_a_png_with_few_bits(depth, row, grey):
    file = with_chunk(png_header(2, 1, depth, 0, b"\0" + row), chunk(b"tRNS", b"\0\1"))
    assert decoded(file)[0, :, 0].tolist() == [255, grey]


@pytest.mark.parametrize(
    "added",
    [
        chunk(b"zTXt", b"Raw profile type xmp\0\0" + zlib.compress(bytes(2 << 20))),
        *(chunk(b"tEXt", name + b"\0none") for name in (b"transparency", b"icc_profile", b"interlace", b"bbox")),
        chunk(b"tEXt", b"Title\0A")[:-4] + bytes(4),
        chunk(b"iCCP", b"Cut\0"),
    ],
    ids=range(7),
)
def test_a_pngs_metadata_never_spoils_its_picture(added):
    assert np.array_equal(decoded(with_chunk(saved(QUARTERS, "PNG"), added)), QUARTERS)


def test_a_pngs_exif_may_be_text():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    text = f"Raw profile type exif\0\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n"
    file = with_chunk(saved(np.rot90(QUARTERS), "PNG"), chunk(b"tEXt", text.encode()))
    assert np.array_equal(decoded(file), QUARTERS)


def test_grey_of_every_depth_and_cmyk():
    grey = QUARTERS[..., 0]
    for file in (saved(grey, "PNG"), saved(grey, "JPEG"), saved(grey.astype(np.uint16) * 257, "PNG")):
        assert looks_like(decoded(file), np.dstack([grey] * 3))
    assert looks_like(decoded(saved(grey > 100, "PNG")), np.dstack([grey > 100] * 3) * 255)
    assert looks_like(decoded(saved(Image.fromarray(QUARTERS).convert("CMYK"), "JPEG")), QUARTERS)


def profile(swapped=False, gamma=2.4):
    """sRGB's, or a variant of it. `swapped` exchanges red and green."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = data.replace(struct.pack(">i", round(2.4 * 65536)), struct.pack(">i", round(gamma * 65536)))
    return data.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ") if swapped else data


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("padding", [0, 2 << 20])
def test_a_colour_profile_is_applied(kind, padding):
    attached = profile(swapped=True) + bytes(padding)
    assert looks_like(decoded(saved(QUARTERS[..., [1, 0, 2]], kind, icc_profile=attached)), QUARTERS)


def test_a_colour_profile_is_applied_to_a_palette_with_transparency():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 0, 255, 0])
    file = saved(palette, "PNG", transparency=b"\0\x80", icc_profile=profile(swapped=True))
    assert looks_like(decoded(file), np.array([[[255, 255, 255], [255, 127, 127]]]))


def test_a_profile_for_srgb_a_broken_one_and_one_for_other_channels_change_no_pixel():
    pixels = noise(32, 32)
    for attached in (profile(), profile(gamma=2.405), b"broken"):
        assert np.array_equal(decoded(saved(pixels, "PNG", icc_profile=attached)), pixels)
    assert np.array_equal(decoded(saved(pixels[..., 0], "PNG", icc_profile=profile(gamma=1)))[..., 0], pixels[..., 0])
    assert not looks_like(decoded(saved(pixels, "PNG", icc_profile=profile(gamma=1))), pixels)


@pytest.mark.filterwarnings("error")
def test_a_huge_gif_or_webp_is_refused_for_its_size_before_pillow_allocates_it(monkeypatch):
    gif, huge = saved(Image.new("P", (4, 4)), "GIF", disposal=2, comment=",!"), struct.pack("<HH", 13000, 13000)
    start, screen_to_frame, end = gif.split(size := b"\4\0\4\0")
    gifs = [start + screen + screen_to_frame + frame + end for screen, frame in ((huge, size), (size, huge))]
    webp = bytearray(saved(QUARTERS, "WEBP", save_all=True, append_images=[Image.fromarray(255 - QUARTERS)]))
    webp[24:30] = (15999).to_bytes(3, "little") * 2
    monkeypatch.setattr(Image.core, "fill", lambda *given: pytest.fail("Pillow allocated the image"))
    for data in (*gifs, bytes(webp)):
        with pytest.raises(RequestError, match=r"limit (is|of) 67,108,864"):
            ImageSource(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_anywhere_is_refused_or_has_all_its_pixels(kind):
    data = saved(noise(24, 24), kind)
    whole, refused = decoded(data), 0
    for length in (lengths := [*range(40), *range(40, len(data), 13)]):
        try:
            assert np.array_equal(decoded(data[:length]), whole)
        except RequestError as error:
            refused += 1
            assert "cut short" in str(error) or length < 12
    assert refused >= len(lengths) - 3


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_bytes_give_pixels_or_a_request_error(kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    data, random, outcomes = saved(noise(16, 16), kind, exif=exif), np.random.default_rng(0), set()
    for _ in range(300):
        damaged = bytearray(data)
        damaged[random.integers(min(len(data), 900))] = random.integers(256)
        try:
            source = ImageSource(bytes(damaged))
            outcomes.add(source.decode().shape[2] if source.width * source.height < 1 << 16 else 3)
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([b""], "The image is not a PNG, JPEG, WebP or GIF file"),
        ([b"<svg xmlns='http://www.w3.org/2000/svg'/>"], "is not a PNG"),
        ([b"RIFF\0\0\0\0WAVEfmt "], "is not a PNG"),
        ([png_header(8, 8), saved(QUARTERS, "BMP")], "Image 2 is not a PNG"),
        ([png_header(8193, 8192)], "8193 x 8192 pixels, and the limit is 67,108,864"),
        ([png_header(2**31 - 1, 2**31 - 1)], "the limit is 67,108,864"),
        ([png_header(201, 1)], "one side may be at most 200 times the other"),
        ([b"\x89PNG" + bytes(MAX_FILE_BYTES)], "larger than the limit of 64 MiB"),
        ([png_header(8, 8)] * (MAX_IMAGES + 1), "257 images, and the limit is 256"),
        ([png_header(8000, 8000)] * 3, "at least 12288 tokens, which exceeds the context window of 8192"),
    ],
    ids=range(10),
)
def test_a_refusal_comes_before_any_large_allocation(monkeypatch, files, message):
    monkeypatch.setattr(ImageSource, "decode", lambda source: pytest.fail("an image was decoded"))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=message):
            QWEN.read(files, 8192)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@given(st.tuples(*[st.integers(1, 90)] * 4), st.sampled_from(["BICUBIC", "LANCZOS"]))
def test_the_resize_gives_pillows_bytes(sizes, name):
    pixels, kind = noise(*sizes[:2]), {"BICUBIC": BICUBIC, "LANCZOS": LANCZOS}[name]
    wanted = Image.fromarray(pixels)
    for size in [(sizes[2], sizes[0]), sizes[2:]]:  # apart, since Pillow's releases differ in the order of the two
        wanted = wanted.resize(size, Image.Resampling[name])
    assert np.array_equal(resize(pixels, *sizes[2:], kind), wanted)


def test_the_resize_has_the_same_bytes_everywhere():
    pixels = (np.arange(97 * 61 * 3) ** 2 % 251).astype(np.uint8).reshape(97, 61, 3)
    assert [zlib.crc32(resize(pixels, 200, 40, kind).tobytes()) for kind in (BICUBIC, LANCZOS)] == [
        2845886582,
        2793259765,
    ]


@given(sides, sides)
def test_qwens_sizes_are_those_of_transformers(width, height):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    if max(width, height) <= 200 * min(width, height):
        wanted = smart_resize(height, width, 32, 64 * 32**2, 4096 * 32**2)
        assert tuple(32 * side for side in QWEN._grid(width, height)) == wanted


@given(sides, sides, st.integers(1, 300), st.integers(0, 300))
def test_no_size_passes_the_most_tokens_that_the_plan_has_room_for(width, height, least, more):
    processor = GridProcessor(placeholder=PAD, marker="<pad>", side=32, min_tokens=least, max_tokens=least + more)
    assert 0 < processor.rows(width, height) <= least + more


@pytest.mark.parametrize(("height", "width"), [(30, 40), (200, 51), (33, 33), (3, 150)])
@pytest.mark.parametrize("across", [1, 4])
def test_tiles_are_those_of_transformers(height, width, across):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    sizes = {"size": {"longest_edge": 16 * across}, "max_image_size": {"longest_edge": 16}}
    theirs = Idefics3ImageProcessorPil(**sizes, do_rescale=False, do_normalize=False)
    wanted = np.moveaxis(theirs([Image.fromarray(pixels := noise(height, width))])["pixel_values"][0], 1, -1)
    ours = TileProcessor(
        placeholder=PAD, marker="@", side=16, across=across, tile_tokens=2, encode=lambda text: [PAD] * text.count("@")
    )
    image = ours.from_pixels(pixels)
    # Pillow may shrink a tall image's columns before its rows, and so round differently.
    assert np.abs(image.tiles - wanted.astype(int)).max() <= (2 if height > width else 0)
    assert len(image.slots) == ours.rows(width, height) and ours.fits(image)


def test_the_digest_follows_the_pixels_and_not_the_file():
    pixels, other = noise(256, 256), noise(256, 256)
    other[100, 100, 1] ^= 1
    images = QWEN.read([saved(pixels, "PNG"), saved(pixels, "WEBP", lossless=True), saved(other, "PNG")])
    assert images[0].digest == images[1].digest == QWEN.from_pixels(pixels).digest != images[2].digest
    assert len({QWEN.from_pixels(np.zeros((*size, 3), np.uint8)).digest for size in [(256, 512), (512, 256)]}) == 2
