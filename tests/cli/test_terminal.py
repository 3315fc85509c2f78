"""What a person at a terminal sees: tables that fit, and a quiet Ctrl-C."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
from onnx.helper import make_node
from PIL import Image

from tests.cli.models import pyramid, saved
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model
from trtgraft.api import bench
from trtgraft.cli.console import print_table, table

LONG_NAME = "/model/model/decoder/layers.0/encoder-attn/sampling_offsets/up-sample/Resize"


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def widest(text):
    return max(map(len, text.splitlines()))


def test_the_report_fits_and_keeps_names_whole(narrow, folder):
    model = saved(pyramid(name=LONG_NAME), folder)
    report = run_cli("patch", model, "-o", folder / "out.onnx", "--plugins=all").stdout
    assert widest(report.partition("Wrote")[0]) <= 80
    assert {LONG_NAME, "resize", "GraftResize"} <= set(report.split())


def test_a_name_wider_than_the_terminal_has_a_line_to_itself(narrow, folder):
    model = saved(pyramid(name=2 * LONG_NAME), folder)
    assert 2 * LONG_NAME in run_cli("patch", model, "-o", folder / "out.onnx").stdout.splitlines()


def test_a_pipe_gets_each_row_on_one_line(folder, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(sys, "__stdout__", None)
    model = saved(pyramid(name=LONG_NAME), folder)
    report = run_cli("patch", model, "-o", folder / "out.onnx", "--plugins=all").stdout
    assert any(LONG_NAME in line and "GraftResize" in line for line in report.splitlines())


def test_the_comparison_fits(narrow, model):
    printed = run_cli("compare", model, "--device=cpu").stdout.partition("The CPU path")[0]
    assert "passed" in printed and widest(printed) <= 80


@pytest.mark.parametrize("length", range(1, 76, 2))
def test_no_word_is_split_whatever_the_widths(length, narrow, capsys):
    cells = ("n" * length, "two words", f"some prose about {'t' * 30} that needs a second line")
    rows = table("Name", "Kind", "Why")
    rows.add_row(*cells)
    print_table(rows)
    printed = capsys.readouterr().out
    assert widest(printed) <= 80
    assert set(" ".join(cells).split()) <= set(printed.split())


def test_bench_fits_and_says_what_it_assumed(narrow, folder, monkeypatch):
    session = SimpleNamespace(time=lambda feeds, seconds: [123.0, 125.0], device_memory=2**33)
    monkeypatch.setattr(bench, "open_unchecked", lambda *_, **__: contextlib.nullcontext(session))
    monkeypatch.setattr(bench, "find_tensorrt", lambda: "TensorRT")
    monkeypatch.setattr(bench.cuda, "device_info", lambda: SimpleNamespace(name="GPU"))
    Image.new("RGB", (40, 30)).save(folder / "photo.png")
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": (1, 3, 8, 8)})
    outcome = run_cli("bench", saved(model, folder), "--inputs", folder / "photo.png")
    assert outcome.status == 0, outcome.stderr
    assert "Input 'x': " in outcome.stderr
    assert "8192.0 MiB" in outcome.stdout and widest(outcome.stdout) <= 80


INTERRUPTED_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(*_):
    signal.raise_signal(signal.SIGINT)
def define_a_class():
    type("Owner", (), dict(member=type("Member", (), dict(__set_name__=interrupt))()))
class Finder:
    def find_spec(self, name, *_):
        if name == "{module}":
            {action}()
sys.meta_path.insert(0, Finder())
runpy.run_module("trtgraft", run_name="__main__")
"""


@pytest.mark.parametrize(("module", "action"), [("typer", "interrupt"), ("rich", "define_a_class")])
def test_ctrl_c_during_start_up(module, action):
    script = INTERRUPTED_IMPORT.format(module=module, action=action)
    done = subprocess.run([sys.executable, "-c", script, "paths"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")
