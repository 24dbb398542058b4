"""The examples in the manual run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.extras import marked, needs_graphviz, needs_onnx, needs_torch

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)))
}


@pytest.mark.parametrize("page", marked(EXAMPLES, onnx=needs_onnx, command=needs_graphviz, pytorch=needs_torch))
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(EXAMPLES[page], encoding="utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_architecture_page_names_real_files():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    real = [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in ROOT.glob("[a-z]*/**/*")]
    real += [f"/{path.name}/" for path in ROOT.iterdir()]
    assert len(named) > 50 and not [name for name in named if not any(path.endswith(f"/{name}") for path in real)]
