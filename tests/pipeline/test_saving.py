import gzip
import io
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import moco_nb as mn
from moco_nb import cli, examples
from moco_nb.formats import files
from moco_nb.targets.onnx import writer as onnx

RESULT = mn.convert(examples.digits())
MODEL = bytes(RESULT)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs pipes and /dev/fd")


@on_linux
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_written_into(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "_SMALLEST_THREADED", 0)  # A large file is written with seeks.
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    keeps_open = os.open(pipe, os.O_RDWR)
    with pipe.open("rb") as reader, ThreadPoolExecutor(1) as pool:
        received = pool.submit(reader.read)
        try:
            RESULT.save(tmp_path / name)
        finally:
            os.close(keeps_open)
        assert received.result() == MODEL
    assert pipe.is_fifo()


@on_linux
def test_a_device_is_written_into():
    import tty

    b = mn.Builder()
    result = mn.convert(b.graph({"y": b.relu(b.input("x", "float32", [2]))}))
    controller, terminal = os.openpty()
    with open(controller, "rb") as reader, open(terminal, "wb"):
        tty.setraw(terminal)
        result.save(os.ttyname(terminal))
        assert reader.read(result.nbytes) == bytes(result)


@on_linux
def test_an_open_descriptor_keeps_its_file_and_position(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(b"before")
        RESULT.save(f"/dev/fd/{file.fileno()}")
        file.write(b"after")
    assert (tmp_path / "log").read_bytes() == b"before" + MODEL + b"after"


@on_linux
def test_the_command_writes_only_the_model_to_stdout():
    command = [sys.executable, "-m", "moco_nb", "convert", examples.digits(), "--to", "tflite"]
    done = subprocess.run([*command, "-o", "/dev/stdout"], capture_output=True, check=True)
    assert done.stdout == MODEL
    assert b"Wrote" in done.stderr


@on_linux
def test_a_link_stays_a_link_and_its_file_keeps_its_mode(tmp_path):
    (real := tmp_path / "real").write_bytes(b"earlier")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    RESULT.save(link)
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (MODEL, 0o640)


def test_a_file_that_may_not_be_written_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "kept").write_bytes(b"earlier")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to any file.
    with pytest.raises(mn.UsageError, match="Permission denied"):
        RESULT.save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"earlier"]


@on_linux
@pytest.mark.parametrize("name", ["loop", "loop/model", "missing/model", "x" * 300], ids=len)
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(mn.UsageError, match="Cannot write"):
        RESULT.save(tmp_path / name)


def test_file_objects_are_written_from_their_position_and_left_open():
    class Trickle(io.RawIOBase):
        taken = b""

        def write(self, data):
            self.taken += bytes(data[:1000])
            return len(data[:1000])

    buffer, packed, trickle = io.BytesIO(), io.BytesIO(), Trickle()
    buffer.write(b"before")
    with gzip.open(packed, "wb") as zipped:
        for file in (buffer, zipped, trickle):
            RESULT.save(file)
    assert buffer.getvalue() == b"before" + MODEL
    assert gzip.decompress(packed.getvalue()) == trickle.taken == MODEL


@pytest.mark.parametrize("mode", ["w", "rb", "closed"])
def test_a_file_that_takes_no_bytes_is_refused(tmp_path, mode):
    (path := tmp_path / "file").touch()
    with path.open("wb" if mode == "closed" else mode) as file:
        if mode == "closed":
            file.close()
        with pytest.raises(mn.UsageError, match="'wb'"):
            RESULT.save(file)


def test_a_model_of_two_files_needs_a_path(monkeypatch):
    monkeypatch.setattr(onnx, "LARGEST_FILE", 1000)
    with pytest.raises(mn.UsageError, match="too large for one file"):
        mn.convert(examples.digits(), "onnx").save(io.BytesIO())


@pytest.mark.parametrize("path", [None, 1, "", "a\0b.tflite", "\ud800"], ids=ascii)
def test_saving_to_what_is_no_path_is_refused(path):
    with pytest.raises(mn.UsageError, match="is not a path"):
        RESULT.save(path)


WITH_A_PATH = {
    "source": mn.load,
    "calibration": lambda path: mn.convert(examples.digits(), quantize="int8", calibration=path),
    "samples": RESULT.verify,
    "info": lambda path: mn.load(examples.digits(), info=path),
    "customop": lambda path: mn.load(examples.digits(), customop=path),
    "picture": lambda path: RESULT.graph.show().save(path),
    "command": lambda path: cli.parse(["convert", path]),
}


@pytest.mark.parametrize("name", WITH_A_PATH)
def test_a_nul_in_any_path_is_refused(name):
    with pytest.raises(mn.UsageError, match=r"is not a path|NUL"):
        WITH_A_PATH[name]("a\0b.svg")


def test_a_folder_gets_a_file_named_after_the_source(tmp_path):
    assert RESULT.save(f"{tmp_path}/new/folder/") == tmp_path / "new/folder/digits.tflite"
    saved = RESULT.save(tmp_path)
    assert saved.read_bytes() == (tmp_path / "new/folder/digits.tflite").read_bytes() == MODEL
    assert mn.convert(MODEL).save(tmp_path).name == "model.tflite"
    with pytest.raises(mn.UsageError, match="is the source"):
        mn.convert(saved).save(tmp_path)
