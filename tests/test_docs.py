"""The Python in the README and the manual runs as written."""

import re
from pathlib import Path

import jax
import pytest

import jaxblock as jb

ROOT = Path(__file__).parent.parent
PAGES = {
    p.name: p.read_text(encoding="utf-8")
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL):
            exec(compile(block, name, "exec"), namespace)


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", "".join(PAGES.values())))
    assert set(jb.__all__) - words == set()
