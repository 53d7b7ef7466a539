"""Rules that hold for the code as a whole."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mitoray

ROOT = Path(__file__).parents[1]
IMPORT_EVERYTHING = """
import importlib.util, logging, os, pathlib, re, signal, sys, warnings
import PIL.Image, mitoray

def describe():
    named = {n: (l.level, l.handlers[:]) for n, l in logging.root.manager.loggerDict.items()
             if isinstance(l, logging.Logger) and (l.level or l.handlers)}
    signals = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    return PIL.Image.MAX_IMAGE_PIXELS, warnings.filters[:], dict(os.environ), named, signals

files = [path for path in pathlib.Path("mitoray").rglob("*.py") if path.stem != "__main__"]
if not importlib.util.find_spec("pylibCZIrw"):  # an extra
    files.remove(pathlib.Path("mitoray/io/czi.py"))
for path in files:  # what other libraries do as they are imported is not ours to answer for
    for statement in re.findall(r"(?m)^(?:import|from) (?!mitoray)[^(\\n]+$", path.read_text()):
        exec(statement, {})
before = describe()
for path in files:
    importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
assert describe() == before
"""


@pytest.mark.slow
def test_no_import_changes_the_host_program():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], cwd=ROOT, check=True)


def test_no_module_hides_a_verb_of_its_name():
    assert not {path.stem for path in ROOT.glob("mitoray/*")} & set(mitoray.__all__)


def test_one_file_holds_rays_internals():
    private = re.compile(r"from ray[\w.]*\.(_\w+|core|v2)\b|\bray\._|\bcontext\._|__internal")
    holders = [
        path.name for path in ROOT.glob("mitoray/**/*.py") if private.search(path.read_text())
    ]
    assert holders == ["ray_internals.py"]


@pytest.mark.slow
def test_every_benchmark_imports():
    names = [path.stem for path in ROOT.glob("benchmarks/*.py")]
    assert len(names) > 10
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    subprocess.run(command, cwd=ROOT / "benchmarks", check=True)
