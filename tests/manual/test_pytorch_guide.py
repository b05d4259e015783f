"""Follows "My export differs from PyTorch", with the page's own code and commands."""

import importlib.util
import subprocess
import sys

import pytest

from tests.manual.pages import code_blocks
from tests.support.servers import ROOT
from tests.support.stack import ONNXRAY


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="PyTorch is not installed: `make torch` adds it."
)
def test_the_guide_leads_to_the_line_and_its_remedy_works(tmp_path):
    page = (ROOT / "docs" / "guides" / "pytorch.md").read_text()
    model, export, console, remedy, check = (block.text for block in code_blocks(page))
    command, *shown = console.splitlines()

    def export_and_run(source, script):
        (tmp_path / "model.py").write_text(source)
        (tmp_path / "export.py").write_text(script)
        subprocess.run([sys.executable, "-B", "export.py"], cwd=tmp_path, check=True)
        return subprocess.run([*ONNXRAY, *command.split()[2:]], cwd=tmp_path, capture_output=True, text=True)

    wrong = export_and_run(model, export)
    assert wrong.returncode == 1
    assert all(line in " ".join(wrong.stdout.split()) for line in shown if line != "..."), wrong.stdout

    lines = model.splitlines(keepends=True)
    lines[6:8] = [remedy]
    mended = export_and_run("".join(lines), export + check)
    assert mended.returncode == 0 and "uspect" not in mended.stdout
