"""The `jqops` command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jqops._cli import main
from tests import micro, vela
from tests.tflite_cases import File

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = File()
    x, out = file.input((1, 4, 4, 2), "int8", 0.5, -3), ("int8", 4.0, 1)
    kernel, bias = file.constant((3, 3, 3, 2), "int8", 0.01), file.constant([1, 2, 3], "int32", 0.005)
    y = file.apply(
        "CONV_2D", [x, kernel, bias], file.tensor((1, 4, 4, 3), *out), "Conv2D", strideH=1, strideW=1, output=False
    )
    file.graph.tensors[y].name = "conv\x1b[2J"
    file.apply("LOG_SOFTMAX", [y], file.tensor((1, 4, 4, 3), "int8", 1 / 16, 127))
    (tmp_path / "m.tflite").write_bytes(file.content)
    np.save("x.npy", file.fed[0])
    return file


def test_inspect(file, capsys):
    assert main(["inspect", "m.tflite", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    conv, last = report["layers"]
    assert (conv["shape"], conv["scale"], conv["zero_point"], report["macs"]) == ([1, 4, 4, 3], 4.0, 1, 48 * 18)
    assert vela.cpu_operators(file.content) == ["LOG_SOFTMAX"]
    assert (conv["placement"], last["placement"]) == ("npu", "cpu")
    needs = report["footprint"]
    assert (needs["flash"], needs["builtins"]) == (len(file.content), ["CONV_2D", "LOG_SOFTMAX"])
    assert (needs["peak"]["builtin"], needs["peak"]["memory"]) == ("LOG_SOFTMAX", 96)
    assert main(["inspect", "m.tflite", "--plot", "memory.svg"]) == 0
    text = capsys.readouterr().out
    assert f"{needs['arena']:,}" in text and "<svg" in Path("memory.svg").read_text()
    assert last["reason"] in text and "864" in text and "\x1b" not in text


def test_run(file, capsys):
    x, expected = file.fed[0], micro.run_micro(file.content, *file.fed)[0]
    # Codes and floats, in the forms that people save them in.
    for form in (x, x[0].astype(">i8"), np.asfortranarray((x.astype(np.float64) + 3) * 0.5)):
        np.save("x.npy", form)
        assert main(["run", "m.tflite", "x.npy", "-o", "y"]) == 0
        np.testing.assert_array_equal(np.load("y"), expected, strict=True)
    capsys.readouterr()
    assert main(["run", "m.tflite", "x.npy", "--json", "--dequantize"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["values"] == ((expected - 127.0) / 16).tolist()


def test_compare(file, capsys, tmp_path):
    assert main(["compare", "m.tflite", "--against", "litert", "--json", "--plot", "p.png"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["first_departure"] is None
    assert [(layer["size"], layer["snr"]) for layer in report["layers"]] == [(8 * 48, None)] * 2
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_options_may_come_before_the_inputs(file, capsys):
    assert main(["compare", "m.tflite", "--isolated", "absent.npy"]) == 1
    assert "absent.npy: No such file" in capsys.readouterr().err
    for wrong in ("compare m.tflite --exact x.npy", "inspect m.tflite x.npy"):
        with pytest.raises(SystemExit, match="2"):
            main(wrong.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect absent.tflite", "absent.tflite: No such file"),
        ("inspect .", "Is a directory"),
        ("inspect x.npy", "not a TFLite model"),
        ("inspect m.tflite --target acl", "target 'acl'"),
        ("run m.tflite x.npy x.npy", "got 2 input files"),
        ("run m.tflite m.tflite", "not a whole .npy file"),
        ("run m.tflite cut.npy", "not a whole .npy file"),
        ("run m.tflite objects.npy", "not a whole .npy file"),
        ("run m.tflite text.npy", "Expected some floats or integer codes"),
        ("run m.tflite shape.npy", "expected shape (1, 4, 4, 2)"),
        ("run m.tflite range.npy", "do not fit int8"),
        ("run m.tflite nan.npy", "NaN"),
        ("run m.tflite x.npy -o m.tflite", "would be overwritten"),
        ("run m.tflite x.npy -o a.npy -o b.npy", "once for each"),
        ("run m.tflite x.npy -o absent/y.npy", "absent/y.npy: No such file"),
    ],
)
def test_mistakes(file, capsys, tmp_path, arguments, cause):
    x = file.fed[0]
    bad = {"objects": [{}], "text": ["a"], "shape": x.T, "range": np.full(x.shape, 300), "nan": x * np.nan}
    for name, array in bad.items():
        np.save(name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    assert main(arguments.split()) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("jqops: error: ") and cause in printed.err


def test_as_a_process():
    done = subprocess.run([sys.executable, "-m", "jqops"], capture_output=True, text=True)
    assert done.returncode == 2 and "usage: jqops" in done.stderr and "Traceback" not in done.stderr


def test_inspect_flags_unsafe_forms(file, capsys, tmp_path):
    assert main(["inspect", "m.tflite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hazards"] == []
    y = file.tensor((1, 600), "int8", 2**-8, -128)
    file.graph.tensors[y].name = "flat\x1b[2J"
    file.apply("SOFTMAX", [file.input((1, 600), "int8", 0.1)], y, "Softmax", beta=1.0)
    (tmp_path / "m.tflite").write_bytes(file.content)
    assert main(["inspect", "m.tflite", "--json"]) == 0
    (hazard,) = json.loads(capsys.readouterr().out)["hazards"]
    assert (hazard["builtin"], hazard["tensor"], hazard["builds"]) == ("SOFTMAX", "flat\x1b[2J", "every build")
    assert main(["inspect", "m.tflite"]) == 0
    text = capsys.readouterr().out
    assert hazard["effect"] in text and "\x1b" not in text
