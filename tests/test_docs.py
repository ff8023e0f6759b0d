"""The manual's examples run as it tells a reader to run them."""

import importlib.util
import os
import pathlib
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = sorted(f"docs/{page.stem}" for page in ROOT.glob("docs/*.md"))
QUICKSTART = "docs/quickstart"
LAUNCHERS = {"python": [], "torchrun": ["-m", "torch.distributed.run"]}


def text(page):
    return (ROOT / f"{page}.md").read_text()


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def output_of(command, folder):
    launcher, *arguments = shlex.split(command)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(
        [sys.executable, *LAUNCHERS[launcher], *arguments],
        cwd=folder,
        env=os.environ | loopback,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.terminate()  # if it were killed, torchrun would leave its ranks running
    assert process.returncode == 0, errors
    return output


def test_the_readme_prints_the_numbers_that_it_shows(tmp_path):
    (example,) = blocks("README")
    (tmp_path / "example.py").write_text(example)
    assert [output_of("python example.py", tmp_path)] == blocks("README", "text")


@pytest.mark.parametrize("step", range(len(blocks(QUICKSTART))))
def test_the_quickstart_prints_the_loss_that_it_promises(tmp_path, step):
    scripts, commands = blocks(QUICKSTART), blocks(QUICKSTART, "sh")
    for script, command in zip(scripts, commands, strict=True):
        name = command.split()[-1]
        assert script.startswith(f"# {name}\n")
        (tmp_path / name).write_text(script)
    (promised,) = re.findall(r"prints `(.*?)`", text(QUICKSTART))
    assert promised in output_of(commands[step], tmp_path).splitlines()


@pytest.mark.parametrize("page", [page for page in PAGES if page != QUICKSTART and blocks(page)])
def test_a_pages_examples_run_in_order_with_no_other_setup(ranks, page):
    examples = blocks(page)
    if not importlib.util.find_spec("torchtitan"):  # it needs Python 3.11
        examples = [block for block in examples if "torchtitan" not in block]
    script = "\n".join(examples)

    def run():
        with mock.patch("torch.distributed.init_process_group"):  # these ranks have their group
            exec(script, {})

    if script.startswith("# torchrun --nproc-per-node 4 "):
        ranks.run(run)
    else:
        exec(script, {})


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to #{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
