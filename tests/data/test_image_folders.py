import shutil

import numpy as np
import pytest
from PIL import Image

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
