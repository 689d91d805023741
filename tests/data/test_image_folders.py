import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from natgrad.data import image_folders, load_file

IMAGES = np.random.default_rng(0).integers(256, size=(6, 4, 6, 3), dtype=np.uint8)
PATHS = ["train/cat/a", "train/cat/b", "train/dog/c", "train/dog/more/d", "test/cat/e", "test/dog/f"]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


@pytest.fixture
def root(tmp_path):
    for path, image in zip(PATHS, IMAGES, strict=True):
        save(tmp_path / "pets" / f"{path}.png", image)
    return tmp_path / "pets"


def test_images_keep_their_bytes_and_their_folders_are_the_classes(root):
    data = load_file(root, keep_uint8=True)
    np.testing.assert_array_equal(np.r_[data.train_x, data.test_x], IMAGES, strict=True)
    assert (data.train_y.tolist(), data.test_y.tolist()) == ([0, 0, 1, 1], [0, 1])
    assert (data.name, data.classes, data.pixel_range) == ("pets", ("cat", "dog"), (0, 255))
    np.testing.assert_allclose(load_file(root).test_x, IMAGES[4:] / 255, rtol=1e-6)


def test_a_folder_as_people_keep_it_gives_the_clean_result(root, monkeypatch):
    clean = load_file(root).checksum
    assert load_file(root / "train", test=root / "test").checksum == clean
    for litter in ["train/.DS_Store", "train/cat/._a.png", "train/dog/Thumbs.db", "train/LICENSE.txt"]:
        (root / litter).touch()
    save(root / "train/dog/.ipynb_checkpoints/c.png", IMAGES[0])
    (root / "train/cat/b.png").rename(root / "train/cat/b.PNG")
    (root / "test").rename(root / "Val")
    (root / "train/cat/notes.txt").touch()
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(root.parent))
    with pytest.warns(UserWarning, match=r"Left out 1 file.*notes.txt"):
        assert load_file("~/pets").checksum == clean


def test_without_a_test_part_rows_are_held_out_and_numbers_are_in_order(tmp_path):
    for name in ["10", "2", "A"]:
        for i in range(5):
            save(tmp_path / name / f"{i}.bmp", IMAGES[i, ..., 0])
    data = load_file(tmp_path)
    assert (data.classes, data.train_x.shape, sorted(data.test_y)) == (
        ("2", "10", "A"),
        (12, 4, 6),
        [0, 1, 2],
    )


def test_every_kind_of_image_is_read_as_a_viewer_shows_it(root):
    grey, exif = IMAGES[0, ..., 0], Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    save(root / "train/cat/a.png", grey.astype(np.uint16) * 257)
    save(root / "train/cat/b.png", np.dstack([IMAGES[1], 255 * (grey > 127).astype(np.uint8)]))
    save(root / "train/dog/c.png", np.rot90(IMAGES[2]), exif=exif)
    save(root / "train/dog/more/d.png", Image.fromarray(IMAGES[3]).quantize())
    expected = [np.dstack([grey] * 3), np.where(grey[..., None] > 127, IMAGES[1], 255), *IMAGES[2:4]]
    np.testing.assert_array_equal(load_file(root, keep_uint8=True).train_x, expected)


def png(values):
    """A 16-bit PNG of 1 to 4 channels, which Pillow cannot write."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = values.shape
    header = struct.pack(">2I5B", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + data, b"IEND"]))


def opaque_png(values):
    return png(np.dstack([values, np.full(values.shape[:2], 65535)]))


def netpbm(values, white=65535):
    height, width, channels = values.shape
    return f"P{5 + (channels == 3)} {width} {height} {white}\n".encode() + values.astype(">u2").tobytes()


def tiff(values):
    """An uncompressed little-endian TIFF of one strip."""
    height, width, channels = values.shape
    data = values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 262: 1 + (channels == 3), 273: 8, 277: channels, 279: len(data)}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def write_all(root, suffix, contents):
    for path, content in zip(PATHS, contents, strict=True):
        (root / f"{path}.png").unlink()
        (root / f"{path}.{suffix}").write_bytes(content)


DARK = np.random.default_rng(1).integers(4096, size=IMAGES.shape)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "encode"),
    [("png", png), ("png", opaque_png), ("tif", tiff), ("pgm", netpbm), ("pgm", lambda x: netpbm(x, 4095))],
)
def test_a_dark_16_bit_image_keeps_every_level(root, suffix, encode, channels):
    write_all(root, suffix, map(encode, DARK[..., :channels]))
    data = load_file(root, keep_uint8=True)
    x = np.r_[data.train_x, data.test_x].reshape(*DARK.shape[:3], -1)
    np.testing.assert_allclose(x[..., :channels] * 4095, DARK[..., :channels], atol=0.05)
    np.testing.assert_array_equal(load_file(root, image_size=4).train_x, data.train_x[:, :, 1:5])


def test_8_and_16_bit_images_share_one_white(root):
    (root / "train/cat/b.png").write_bytes(png(DARK[1]))
    expected = IMAGES[:4] / 255
    expected[1] = DARK[1] / 65535
    np.testing.assert_allclose(load_file(root).train_x, expected, rtol=1e-6)


def test_a_transparent_16_bit_image_is_white(root):
    (root / "train/cat/a.png").write_bytes(png(np.dstack([DARK[0], 65535 * (DARK[1, ..., :1] % 2)])))
    expected = np.where(DARK[1, ..., :1] % 2, DARK[0] / 65535, 1)
    np.testing.assert_allclose(load_file(root).train_x[0], expected, rtol=1e-6)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(root, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = IMAGES[0].swapaxes(0, 1) if orientation > 4 else IMAGES[0]
    save(path := root / f"train/cat/0.{suffix}", stored, exif=exif, lossless=True)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(load_file(root, keep_uint8=True).train_x[0], expected)


@pytest.mark.parametrize(
    ("tags", "turns"),
    [
        (struct.pack("<H2H2I2HI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0), -1),  # XResolution as text
        (struct.pack("<H2HI4sI", 1, 0x0112, 2, 3, b"up", 0), 0),
        (b"\xff", 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_faulty_exif_tag_does_not_stop_a_photo(root, tags, turns):
    path = root / "train/cat/0.jpg"
    save(path, np.rot90(IMAGES[0], -turns), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    with Image.open(path) as image:
        expected = np.rot90(np.asarray(image), turns)
    np.testing.assert_array_equal(load_file(root, keep_uint8=True).train_x[0], expected)


def test_image_size_crops_about_the_centre(root):
    save(root / "test/dog/f.png", np.full((9, 20, 3), 7, np.uint8))
    with pytest.raises(ValueError, match=r"f.png has 20 × 9 pixels, but .*a.png has 6 × 4.*--image-size"):
        load_file(root)
    data = load_file(root, image_size=4, keep_uint8=True)
    np.testing.assert_array_equal(data.train_x, IMAGES[:4, :, 1:5])
    assert (data.test_x[1] == 7).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train/dog/c.png").write_text("<html>"), "c.png cannot be read"),
        (
            lambda root: (p := root / "test/cat/e.png").write_bytes(p.read_bytes()[:60]),
            "e.png cannot be read",
        ),
        (lambda root: save(root / "train/cat/z.tif", np.ones((4, 6), np.float32)), "z.tif.*32-bit"),
        (lambda root: save(root / "test/g.png", IMAGES[0]), "g.png has no class"),
        (lambda root: (root / "train/emu").mkdir(), "class 'emu' has no image"),
        (lambda root: save(root / "test/emu/g.png", IMAGES[0]), "class 'emu'.*not in both"),
        (lambda root: shutil.rmtree(root / "train"), "holds test/ but no train/"),
    ],
)
def test_a_bad_image_or_folder_is_named(root, damage, message):
    damage(root)
    with pytest.raises(ValueError, match=message):
        load_file(root)


def test_too_many_pixels_are_refused_before_they_are_read(root, monkeypatch):
    monkeypatch.setattr(image_folders, "MAX_BYTES", IMAGES.nbytes - 1)
    (root / "test/dog/f.png").write_text("never opened")
    with pytest.raises(ValueError, match=r"over the limit.*--image-size"):
        load_file(root)
