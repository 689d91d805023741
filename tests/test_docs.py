"""The manual's examples run and check their results, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

from tests.tiny_language_models import write_model

HUB_MODEL = "distilbert/distilgpt2"
ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in ("*.md", "docs/*.md", "results/**/README.md")
    for path in sorted(ROOT.glob(pattern))
}
EXAMPLES = {
    page: blocks
    for page, text in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
}


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if HUB_MODEL in "".join(EXAMPLES[page]):  # a tiny one in a folder of that name stands in for it
        write_model(tmp_path / HUB_MODEL)
    namespace = {"__name__": __name__}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_assert_a_result(page):
    assert any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse("\n".join(EXAMPLES[page]))))


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(
        r"\]\((?!https?:)([\w./-]+\.\w+|[\w./-]+/|(?=#))(?:#([\w-]+))?\)", PAGES[page]
    ):
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text("utf-8")), (link, anchor)


def test_the_readme_and_the_site_list_every_page():
    site = (ROOT / "mkdocs.yml").read_text("utf-8")
    assert [page for page in PAGES if page not in site] == []
    assert [page for page in PAGES if page.startswith("docs/") and page not in PAGES["README.md"]] == []
