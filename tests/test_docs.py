"""The Python blocks of the manual run, each page's in order, on real ranks."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    "README",
    *(f"docs/{name}" for name in ("losses", "global-mean", "fused", "post-training")),
]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/sharding", *PAGES])
def test_examples_run(ranks, page):
    assert blocks(page)
    setup = blocks("docs/sharding")[0]
    script = "\n".join([setup, *(block for block in blocks(page) if block != setup)])
    ranks.run(lambda: exec(script, {}))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
