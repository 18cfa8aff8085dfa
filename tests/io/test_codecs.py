"""What a lossy or many-channel file keeps when it is edited and saved in its own format."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from file_helpers import PROFILE
from fill_helpers import box, noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, JpegImagePlugin

from fastfill.data.decoding import read_pixels, read_reduced
from fastfill.errors import InputError
from fastfill.io.encoding import encode
from fastfill.io.images import decode_photo

jpeglib = pytest.importorskip("jpeglib")


def scene(height, width, mode="RGB"):
    """Smooth colours under fine grain."""
    smooth = cv2.resize(noise(height // 12 + 2, width // 12 + 2, len(mode)), (width, height))
    pixels = np.atleast_3d(smooth) // 8 * 7 + noise(height, width, 1, seed=1) // 8
    return Image.frombytes(mode, (width, height), pixels.tobytes())


def saved(image, format, orientation=1, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = orientation
    image.save(file, format, exif=exif.tobytes(), **options)
    return file.getvalue()


def read(data):
    return decode_photo(io.BytesIO(data), "file")


def shown(data):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))).astype(int)


def painted(data, hole, format, value=(200, 40, 90, 160)):
    photo = read(data)
    pixels = photo.pixels.copy()
    pixels[hole] = value[: pixels.shape[2]]
    return encode(photo.edited(pixels, hole), format)


def far_from(hole, margin):
    return cv2.dilate(hole.view(np.uint8), np.ones((2 * margin + 1,) * 2, np.uint8)) == 0


@given(
    st.integers(50, 99),
    st.integers(50, 99),
    st.sampled_from([("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2), ("CMYK", 0)]),
    st.sampled_from([{}, {"progressive": True}, {"restart_marker_blocks": 3}]),
    st.integers(85, 100),
)
def test_a_jpeg_changes_only_around_its_holes_however_often_it_is_edited(height, width, kind, options, quality):
    data = source = saved(scene(height, width, kind[0]), "JPEG", quality=quality, subsampling=kind[1], **options)
    holes = [box((height, width), 2, 15, 3, 14), box((height, width), height - 12, height, width - 12, width)]
    for hole in holes * 2:
        data = painted(data, hole, "JPEG")
    far = far_from(holes[0], 3) & far_from(holes[1], 17)
    assert np.array_equal(shown(data)[far], shown(source)[far])
    for hole in holes:
        assert abs(shown(data)[far_from(~hole, 3)] - (200, 40, 90, 160)[: len(kind[0])]).mean() < 8


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_a_jpeg_is_turned_without_loss_where_its_size_allows(orientation, subsampling):
    source = saved(scene(48, 80), "JPEG", orientation, quality=40, subsampling=subsampling)
    difference = abs(shown(encode(read(source), "JPEG")) - shown(source))
    assert difference.max() <= 4 and difference.mean() < 0.5  # the decoder's rounding is not symmetric


def test_turning_moves_coefficients_and_changes_none(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(scene(40, 64), "JPEG", 6, quality=98))  # 40 rows are whole for luma alone
    (tmp_path / "b.jpg").write_bytes(encode(read((tmp_path / "a.jpg").read_bytes()), "JPEG"))
    before, after = jpeglib.read_dct(tmp_path / "a.jpg"), jpeglib.read_dct(tmp_path / "b.jpg")
    assert np.array_equal(abs(after.Y), abs(np.rot90(before.Y, -1).swapaxes(2, 3)))


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_a_jpeg_of_another_size_is_turned_with_its_tables(subsampling):
    source = saved(scene(45, 77), "JPEG", 6, quality=92, subsampling=subsampling)
    before, after = (Image.open(io.BytesIO(data)) for data in (source, encode(read(source), "JPEG")))
    for number, table in before.quantization.items():
        assert np.array_equal(np.reshape(after.quantization[number], (8, 8)), np.reshape(table, (8, 8)).T)
    assert after.layer[0][1:3] == before.layer[0][2:0:-1]
    assert abs(np.asarray(after) - shown(source)).mean() < 4


def as_ycck(data):
    at = data.index(b"Adobe") + 11
    return data[:at] + b"\2" + data[at + 1 :]


@pytest.mark.parametrize(
    "source",
    [
        saved(scene(48, 64), "JPEG", quality=95, keep_rgb=True),
        as_ycck(saved(scene(48, 64, "CMYK"), "JPEG", quality=95)),
        saved(scene(48, 64), "JPEG", qtables=[[2] * 63 + [400]], subsampling=0),
        saved(scene(48, 64), "JPEG", quality=95)[:-2] + b"\xff\xfe\0\3!" * 80 + b"\xff\xd9",
    ],
    ids=["RGB", "YCCK", "16-bit table", "comments after the scan"],
)
def test_rarer_jpegs(source, capfd):
    hole = box((48, 64), 16, 32, 16, 32)
    out = shown(painted(source, hole, "JPEG"))
    assert np.array_equal(out[far_from(hole, 1)], shown(source)[far_from(hole, 1)])
    assert abs(out[18:30, 18:30] - (200, 40, 90, 160)[: out.shape[2]]).max() <= 2
    assert capfd.readouterr() == ("", "")


def test_threads_rewrite_jpegs_at_once():
    source, hole = saved(scene(96, 96), "JPEG", comment=b"Hello"), box((96, 96), 5, 20, 5, 20)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: painted(source, hole, "JPEG"), range(40)))) == 1


def test_a_jpeg_that_jpeglib_cannot_read_keeps_its_tables(monkeypatch):
    source = saved(scene(48, 64), "JPEG", quality=93, subsampling=1)
    monkeypatch.setattr(jpeglib, "read_dct", lambda path: open(path / "none"))  # noqa: PTH123, SIM115
    out = encode(read(source), "JPEG")
    assert Image.open(io.BytesIO(out)).quantization == Image.open(io.BytesIO(source)).quantization
    assert JpegImagePlugin.get_sampling(Image.open(io.BytesIO(out))) == 1
    assert abs(shown(out) - shown(source)).mean() < 2


def test_without_jpeglib_a_jpeg_is_encoded_again_with_its_turned_tables(monkeypatch):
    monkeypatch.setattr("fastfill.io.formats.jpeg.AVAILABLE", False)
    source = saved(scene(48, 64), "JPEG", 6, quality=93)
    before, after = (Image.open(io.BytesIO(data)) for data in (source, encode(read(source), "JPEG")))
    assert np.array_equal(np.reshape(after.quantization[0], (8, 8)), np.reshape(before.quantization[0], (8, 8)).T)
    assert abs(np.asarray(after) - shown(source)).mean() < 3


@pytest.mark.parametrize("quality", [15, 50, 75, 88, 99])
@pytest.mark.parametrize("method", [0, 6])
def test_a_lossy_webp_keeps_about_its_quality(quality, method):
    image = scene(160, 240)
    image.paste((90, 120, 200), (0, 0, 240, 50))  # so that the encoder's segments differ
    source = saved(image, "WEBP", quality=quality, method=method)
    assert read(source).lossy["quality"] == pytest.approx(quality, abs=3)


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_heic_and_avif_come_back_upright_with_their_profile(tmp_path, format, mode):
    image = scene(65, 96, mode)
    (path := tmp_path / "photo").write_bytes(saved(image, format, 6, quality=95, icc_profile=PROFILE, thumbnails=[32]))
    photo, expected = read(path.read_bytes()), np.atleast_3d(image.rotate(-90, expand=True))
    out = read(encode(photo, format))
    assert (out.format, out.mode, out.info["icc_profile"]) == (format, mode, PROFILE)
    assert abs(out.pixels.astype(int) - expected).mean() < 5
    assert abs(read_pixels(path)[..., 0].astype(int) - expected[..., 0]).mean() < 5
    assert read_reduced(path, lambda height, width: 4)[0].shape == (24, 17, 3)
    with pytest.raises(InputError, match="file: "):
        read(path.read_bytes()[: path.stat().st_size // 2])


def test_a_deep_heic_keeps_its_depth_and_its_colour_tag():
    ramp, file = np.linspace(0, 65535, 1024).astype(np.uint16)[None, :, None].repeat(64, 0).repeat(3, 2), io.BytesIO()
    tag = {"color_primaries": 9, "transfer_characteristics": 16}
    pillow_heif.encode("RGB;16", (1024, 64), ramp.tobytes(), file, quality=-1, **tag)
    photo = read(file.getvalue())
    assert np.array_equal(photo.pixels >> 6, ramp >> 6) and photo.pixels.max() == 65535
    out = pillow_heif.open_heif(io.BytesIO(encode(photo, "HEIF")), convert_hdr_to_8bit=False)
    assert len(np.unique(np.asarray(out))) > 700 and tag.items() <= out.info["nclx_profile"].items()
    assert b"cICP\x09\x10\0\1" in encode(photo, "PNG")
    assert b"colrnclx" + struct.pack(">HH", 9, 16) in encode(read(encode(photo, "AVIF")), "AVIF")
    with pytest.raises(InputError, match="HDR or wide-gamut"):
        encode(photo, "JPEG")


@pytest.mark.parametrize(
    ("photometric", "kinds", "dtype", "options"),
    [
        ("rgb", (0,), np.uint8, {}),
        ("rgb", (0,), np.uint16, {"compression": "lzw", "predictor": True}),
        ("rgb", (0, 0), np.uint8, {"tile": (16, 16)}),
        ("rgb", (2, 0), np.uint8, {"compression": "lzw"}),
        ("rgb", (), np.uint16, {"planarconfig": "separate"}),
        ("separated", (0,), np.uint8, {"compression": "zlib"}),
        ("separated", (), np.uint16, {}),
    ],
)
def test_a_tiff_keeps_every_channel(photometric, kinds, dtype, options):
    samples, file = noise(21, 34, (3 if photometric == "rgb" else 4) + len(kinds), dtype=dtype), io.BytesIO()
    stored = np.moveaxis(samples, 2, 0) if "planarconfig" in options else samples
    tifffile.imwrite(file, stored, photometric=photometric, extrasamples=kinds, extratags=[(274, "H", 1, 6)], **options)
    photo = read(file.getvalue())
    with tifffile.TiffFile(io.BytesIO(encode(photo, "TIFF"))) as out:
        assert np.array_equal(out.asarray(), np.rot90(samples, -1))
        assert out.pages.first.extrasamples == kinds
    if kinds:
        with pytest.raises(InputError, match="extra channels; choose TIFF"):
            encode(photo, "PNG")


def test_a_deep_tiff_with_premultiplied_alpha_gives_its_true_colours():
    file = io.BytesIO()
    tifffile.imwrite(
        file, np.full((4, 5, 4), (1000, 2000, 3000, 13107), np.uint16), photometric="rgb", extrasamples=[1]
    )
    assert (read(file.getvalue()).pixels == (5000, 10000, 15000, 13107)).all()
