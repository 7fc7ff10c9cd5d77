import io
import json
import re
import threading

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose, assert_equal
from PIL import Image

import meganeura as mn
from meganeura import data, models, nn
from meganeura.data import images
from tests.support import ROOT, run_python

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = PIXELS[..., 0]


def save(path, image=PIXELS, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **settings)


def whole(folder, size=(12, 20), **settings):
    """The first image as (height, width, 3) from 0 to 255."""
    made = data.ImageFolder(folder, size, **{"mean": 0, "std": 1 / 255, "crop": 1, **settings})
    return made[np.array([0])][0][0].transpose(1, 2, 0)


def test_an_image_is_resized_cropped_and_normalised_as_for_imagenet(tmp_path, rng):
    save(tmp_path / "a/1.png", picture := Image.fromarray(rng.integers(0, 256, (96, 144, 3), np.uint8)))
    resized = np.asarray(picture.resize((48, 32), Image.Resampling.BILINEAR))[2:30, 10:38]
    expected = (resized / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x, labels = data.ImageFolder(tmp_path, 28)[np.array([0])]
    assert x.dtype == np.float32 and labels.tolist() == [0]
    assert_allclose(x[0].transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ViT", {"size": 16, "do_normalize": False}),
        ("ConvNext", {"size": 28, "crop_pct": 0.875, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}),
        ("DeiT", {"size": 32, "crop_size": 24, "do_center_crop": True}),
    ],
)
def test_a_models_preprocessing_gives_the_pixels_of_transformers(kind, settings, tmp_path, rng):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(mn.Error, match=r"has no preprocessor_config\.json"):
        assert models.from_pretrained(tmp_path).preprocessing
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({**settings, "resample": 2}))
    save(tmp_path / "photos/a/1.png", picture := Image.fromarray(rng.integers(0, 256, (96, 96, 3), np.uint8)))
    models.from_pretrained(tmp_path, image_size=42).save_pretrained(tmp_path / "resized")
    for folder in tmp_path, tmp_path / "resized":
        theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
        ours = data.ImageFolder(tmp_path / "photos", **models.from_pretrained(folder).preprocessing)
        assert_allclose(ours[0][0], theirs(picture)["pixel_values"][0], atol=1e-5)
    assert ours.size == (42, 42)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "jpg"])
def test_images_are_turned_upright(suffix, tmp_path):
    upright = np.kron(PIXELS[:2, :3], np.ones((16, 16, 1), np.uint8))
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    for orientation, pixels in enumerate([*stored, turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]], 1):
        (exif := Image.Exif())[0x0112] = orientation
        settings = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {"lossless": True}
        save(tmp_path / f"a/1.{suffix}", pixels, exif=exif, **settings)
        assert_allclose(whole(tmp_path, (32, 48)), upright, atol=2 * (suffix == "jpg") + 1e-3)


@pytest.mark.parametrize(
    "kind", ["grey", "bits", "palette", "clear colour", "alpha", "grey alpha", "cmyk", "16", "16 big", "pgm", "float"]
)
def test_every_mode_gives_what_a_viewer_shows(kind, tmp_path):
    grey, alpha = GREY[..., None].repeat(3, -1), PIXELS[..., 1:2] / 255
    (palette := Image.fromarray(GREY % 4)).putpalette((colours := PIXELS[0, :4]).ravel().tolist())
    name, image, expected = {
        "grey": ("1.png", GREY, grey),
        "bits": ("1.bmp", GREY > 99, (grey > 99) * 255),
        "palette": ("1.gif", palette, colours[GREY % 4]),
        "clear colour": ("1.png", palette, np.where(grey % 4 == 2, 255, colours[GREY % 4])),
        "alpha": ("1.png", np.dstack([PIXELS, PIXELS[..., 1]]), PIXELS * alpha + 255 * (1 - alpha)),
        "grey alpha": ("1.png", PIXELS[..., :2].copy(), grey * alpha + 255 * (1 - alpha)),
        "cmyk": ("1.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        "16": ("1.png", GREY * np.uint16(257), grey),
        "16 big": ("1.tif", (GREY * np.uint16(257)).astype(">u2"), grey),
        "pgm": ("1.pgm", GREY * np.int32(257), grey),
        "float": ("1.tif", GREY / np.float32(255), grey),
    }[kind]
    save(tmp_path / "a" / name, image, **{"transparency": 2} if kind == "clear colour" else {})
    assert_allclose(whole(tmp_path), expected, atol=0.51)


def test_a_large_jpeg_gives_nearly_the_pixels_of_its_whole_decoding(tmp_path):
    save(tmp_path / "jpeg/a/1.jpg", Image.fromarray(PIXELS).resize((1000, 600), Image.Resampling.BICUBIC))
    save(tmp_path / "png/a/1.png", Image.open(tmp_path / "jpeg/a/1.jpg"))
    for augment in False, True:
        assert np.abs(whole(tmp_path / "jpeg", augment=augment) - whole(tmp_path / "png", augment=augment)).mean() < 1


@pytest.mark.posix
def test_folders_as_people_have_them(tmp_path, monkeypatch):
    kept = ["cat/2020/b.JPG", "cat/a.png", "cat/download", "cat/really a png.jpg", "chien é/[1].jpeg"]
    hidden = ["cat/.thumbnails/a.png", ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/@eaDir/a.png"]
    for name in *kept, *hidden, "cover.png":
        save(tmp_path / name, format="PNG")
    for name in "cat/._a.png", "cat/Thumbs.db", "cat/labels.txt", ".DS_Store", "README.md":
        (tmp_path / name).write_bytes(b"no image")
    (tmp_path / "cat/up").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"left out: 1, such as .*cover\.png"):
        folder = data.ImageFolder(".", 4)
    monkeypatch.chdir("cat")
    assert folder.paths == [str(tmp_path / name) for name in kept] and folder.classes == ["cat", "chien é"]
    assert folder[np.arange(5)][1].tolist() == [0, 0, 0, 0, 1]


def test_classes_may_be_given(tmp_path):
    save(tmp_path / "dog/1.png")
    (tmp_path / "emu").mkdir()
    assert data.ImageFolder(tmp_path, 4, classes=["cat", "dog", "emu"]).labels.tolist() == [1]
    with pytest.raises(mn.Error, match="emu holds no images"):
        data.ImageFolder(tmp_path, 4)
    with pytest.raises(mn.Error, match="'dog' is not among the classes"):
        data.ImageFolder(tmp_path, 4, classes=["cat"])


def test_mistakes_are_named(tmp_path):
    for name in "train/cat/1.png", "val/cat/1.png":
        save(tmp_path / name)
    for where, message in ("", "the splits train, val"), ("val/cat", "for each class"), ("none", "cannot read .*none"):
        with pytest.raises(mn.Error, match=message):
            data.ImageFolder(tmp_path / where, 4)
    wrong = {"size": [0, 1.5, (1, 2, 3), 10**6], "crop": [0, "all"], "std": [0], "mean": [(1, 2)], "augment": ["no"]}
    for name, value in ((name, value) for name, values in wrong.items() for value in values):
        with pytest.raises(mn.Error, match=name):
            data.ImageFolder(tmp_path / "val", **{"size": 4, name: value})


def test_a_broken_image_is_named(tmp_path):
    def encoded(pixels, kind):
        Image.fromarray(pixels).save(file := io.BytesIO(), kind)
        return file.getvalue()

    broken = {
        "empty.jpg": b"",
        "page.png": b"<html>",
        "cut.jpg": encoded(PIXELS, "JPEG")[:-99],
        "cut.png": encoded(PIXELS, "PNG")[:-99],
        "script.jpg": encoded(PIXELS, "EPS"),
        "depths.tif": encoded(GREY * np.float32(9), "TIFF"),
    }
    for name, content in broken.items():
        save(tmp_path / name / "a/0.png")
        (tmp_path / name / "a" / name).write_bytes(content)
        with pytest.raises(mn.Error, match=f"cannot read the image .*a.{name}: "):
            train(data.ImageFolder(tmp_path / name, 4))


def test_random_crops_have_the_usual_areas_shapes_and_flips(tmp_path):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), (256, 256))
    save(tmp_path / "a/1.png", np.dstack([ramp, ramp.T, ramp]))
    folder = data.ImageFolder(tmp_path, 32, augment=True, mean=0, std=1)
    x = np.array([folder[0][0] for _ in range(200)])
    across, down = (x[:, 0, 0, -1] - x[:, 0, 0, 0]) * 32 / 31, (x[:, 1, -1, 0] - x[:, 1, 0, 0]) * 32 / 31
    area, ratio = abs(across) * down, abs(across) / down
    assert 0.07 < area.min() < 0.12 and 0.85 < area.max() < 1.01 and 0.4 < (across < 0).mean() < 0.6
    assert 0.72 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.37


def train(folder, **settings):
    mn.seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    return mn.fit(model, folder, **{"loss": mn.cross_entropy, "batch_size": 2, "device": "reference", **settings})


@pytest.fixture
def photos(tmp_path, rng):
    for i in range(6):
        save(tmp_path / f"photos/{i % 2}/{i}.png", rng.integers(0, 256, (9, 9 + i, 3), np.uint8))
    return tmp_path / "photos"


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_augmented_run_resumes_exactly(shuffle, photos, tmp_path):
    def run(**settings):
        return train(data.ImageFolder(photos, 4, augment=True), shuffle=shuffle, **settings).loss

    run(steps=4, run_dir=tmp_path / "run", seed=5)
    assert run(epochs=3, run_dir=tmp_path / "run", resume=True) == run(epochs=3, seed=5)


def test_draws_differ_by_epoch_and_seed_but_not_by_batch_size(photos):
    def seen(**settings):
        class Noting(data.ImageFolder):
            def __getitem__(self, numbers):
                batches.append(super().__getitem__(numbers))
                return batches[-1]

        batches = []
        train(Noting(photos, 4, augment=True), shuffle=False, epochs=2, **settings)
        return np.concatenate([x for x, _ in batches])

    first = seen(seed=1)
    assert_equal(seen(seed=1, batch_size=3), first)
    assert (first[:6] != first[6:]).any((1, 2, 3)).all() and (seen(seed=2) != first).any((1, 2, 3)).all()


def test_the_images_of_a_batch_are_decoded_side_by_side(photos, monkeypatch):
    def together(*arguments, read=images.read_pixels):
        both.wait(60)
        return read(*arguments)

    both = threading.Barrier(2)
    monkeypatch.setattr(images, "read_pixels", together)
    monkeypatch.setattr(images, "usable_threads", lambda: 2)
    folder = data.ImageFolder(photos, 4)
    assert len(train(folder, validation=folder).loss) == 3


@pytest.mark.slow
def test_the_example_learns_its_shapes(tmp_path):
    output = run_python(ROOT / "examples/image_classifier.py", "--device", "cpu", cwd=tmp_path)
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9
    model = models.from_pretrained(tmp_path / "image-classifier")
    assert (model.labels[2], model.preprocessing["size"]) == ("triangle", (64, 64))
