import json
import subprocess
import sys
from pathlib import Path

from test_docs import ROOT, run_cell


def read_pages(directory):
    return {page.name: page.read_text("utf-8") for page in directory.iterdir()}


def test_reference_is_current(tmp_path):
    # In a process of its own, where no other test has registered anything.
    subprocess.run([sys.executable, ROOT / "docs/generate_reference.py", tmp_path], check=True)
    assert read_pages(ROOT / "docs/reference") == read_pages(tmp_path), (
        "python docs/generate_reference.py"
    )


def test_notebook_exports_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = json.loads((ROOT / "examples/data_to_kernel.ipynb").read_text("utf-8"))
    session = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            run_cell("".join(cell["source"]), f"<{cell['id']}>", session)
    assert len(list(Path("submissions").glob("*/kaggle_kernel.py"))) == 3
