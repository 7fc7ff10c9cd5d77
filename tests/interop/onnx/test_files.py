"""Files that cannot be used are refused by name, and external data comes only from the model's folder."""

import os
import sys

import numpy as np
import onnx
import pytest

import meganeura as mn
from tests.interop.onnx.building import loaded, parse
from tests.support import run_python

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)


def linear():
    return parse("(float[n, 3] x) => (float[n, 4] y) {y = MatMul(x, w)}", w=WEIGHT)


def external(location, **entries):
    model = linear()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


@pytest.fixture
def folder(tmp_path):
    """A model's folder with data in it, and the same data outside."""
    (tmp_path / "model/inner").mkdir(parents=True)
    for name in ("outside.bin", "model/data.bin", "model/inner/data.bin"):
        (tmp_path / name).write_bytes(WEIGHT.tobytes())
    return tmp_path / "model"


def test_importing_is_light():
    assert run_python("-c", "import sys, meganeura; print('onnx' in sys.modules)").strip() == "False"


def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(mn.Error, match=r'pip install "onnx>='):
        mn.load_onnx("model.onnx")


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04" + bytes(99), bytes(99), b"\x08\x07"]
)
def test_other_files(content, tmp_path):
    (tmp_path / "thing.onnx").write_bytes(content)
    with pytest.raises(mn.Error, match=r"thing\.onnx.*(empty|not an ONNX model)"):
        mn.load_onnx(tmp_path / "thing.onnx")


@pytest.mark.posix
def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**32)
    for name, cause in [("absent", "No such file"), ("pipe", "regular"), ("", "regular"), ("huge", "2 GiB")]:
        with pytest.raises(mn.Error, match=f"{name}'.*{cause}"):
            mn.load_onnx(tmp_path / name)
    with pytest.raises(mn.Error, match="name of a file, not ModelProto"):
        mn.load_onnx(linear())


def test_cut_at_any_byte(tmp_path):
    model = linear()
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(mn.Error, match=r"cut\.onnx.*(empty|cut short)"):
            mn.load_onnx(tmp_path / "cut.onnx")


def test_any_damaged_byte_gives_a_result_or_our_error(tmp_path):
    text = """(float[n, 1, 4, 4] x) => (float[n, 4] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  s = Constant<value = int64[2] {0, -1}>()
        r = Reshape(c, s)  f = Cast<to = 1>(r)  y = local.F(f)}
        <domain: "local", opset_import: ["": 18]> F (a) => (b) {b = Softmax<axis = 1>(a)}"""
    whole, refused = parse(text, w=np.ones((1, 1, 3, 3))).SerializeToString(), 0
    for place in range(len(whole)):
        for byte in (0, 0xFF, whole[place] ^ 1, whole[place] ^ 8):
            (tmp_path / "model.onnx").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                mn.trace(mn.load_onnx(tmp_path / "model.onnx"), np.ones((2, 1, 4, 4)))
            except mn.Error:
                refused += 1
    assert len(whole) < refused < 4 * len(whole)


@pytest.mark.parametrize("dims", [(2**40, 2**20), (2**62, 4), (3, 5), (3, 3), (-3, -4), (-1, 4)])
@pytest.mark.parametrize("stored", ["raw", "typed", "external"])
def test_a_header_that_claims_another_size(dims, stored, folder):
    model = external("data.bin", length=48) if stored == "external" else linear()
    if stored == "typed":
        model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, (3, 4), WEIGHT.flat))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(mn.Error, match=r"model\.onnx.*tensor 'w'"):
        loaded(model, folder)


@pytest.mark.posix
def test_external_data(folder):
    (folder / "link.bin").symlink_to("inner/data.bin")
    (folder / "later.bin").write_bytes(bytes(8) + WEIGHT.tobytes() + bytes(5))
    models = [external(x) for x in ("data.bin", "inner/data.bin", "./link.bin")]
    for model in [*models, external("later.bin", offset=8, length=48)]:
        assert (loaded(model, folder).state_dict()["w"] == WEIGHT).all()


@pytest.mark.posix
def test_external_data_that_leads_out(folder):
    (folder / "link.bin").symlink_to("../outside.bin")
    (folder / "up").symlink_to("..")
    outside = ["../outside.bin", "inner/../../outside.bin", "..\\outside.bin", "link.bin", "up/outside.bin"]
    for location in [*outside, folder.parent / "outside.bin", folder / "data.bin", "C:/data.bin", "inner/../data.bin"]:
        with pytest.raises(mn.Error, match=r"tensor 'w'.*outside the model's folder"):
            loaded(external(location), folder)


@pytest.mark.posix
def test_external_data_that_is_not_there(folder):
    (folder / "loop").symlink_to("loop")
    (folder / "short.bin").write_bytes(bytes(47))
    models = [external(x) for x in ("absent.bin", "inner", "", "loop", "a\0b", "short.bin")]
    models += [external("data.bin", offset=x) for x in (4, -4, "four", 2**70)]
    for model in models:
        with pytest.raises(mn.Error, match=r"tensor 'w'.*cannot be read"):
            loaded(model, folder)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.posix
def test_a_snapshot_in_the_hugging_face_cache(shared, tmp_path):
    """Its files are links to the repository's blobs, which may be links to blobs that repositories share."""
    blobs, snapshot = (tmp_path / "models--someone--thing" / x for x in ("blobs", "snapshots/0123/onnx"))
    for each in (blobs, snapshot, tmp_path / "blobs/bb"):
        each.mkdir(parents=True)
    (blobs / "aa").write_bytes(external("model.onnx_data").SerializeToString())
    if shared:
        (blobs / "bb").symlink_to("../../blobs/bb/bb00")
    (blobs / "bb").write_bytes(WEIGHT.tobytes())
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    assert (mn.load_onnx(snapshot / "model.onnx").state_dict()["w"] == WEIGHT).all()

    (tmp_path / "private").write_bytes(WEIGHT.tobytes())
    (blobs / "bb").unlink()
    (blobs / "bb").symlink_to("../../private")
    with pytest.raises(mn.Error, match="outside the model's folder"):
        mn.load_onnx(snapshot / "model.onnx")
