"""The examples in the README and the manual run as printed, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from needs import TORCH_RELEASE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "more", [[], ["--dist-vary=1", "--dist-checks=all"]], ids=["plain", "varied"]
)
def test_examples_pass(project, more):
    examples = blocks("README.md", "python") + blocks("docs/writing-tests.md", "python")
    project.write(**{f"test_{index}": source for index, source in enumerate(examples)})
    options = "--dist-world-size=4", "--dist-device=cpu", "--dist-strict", "-W", "error"
    if TORCH_RELEASE == "2.8":
        # Its checkpoint writer calls torch's own deprecated Tensor.storage().
        options += "-W", "ignore:TypedStorage is deprecated"
    run = project.run(*options, *more)
    assert run.status == 0
    assert set(run.outcomes.values()) == {"passed"}
    assert len(run.outcomes) >= "".join(examples).count("def test_")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_lists_every_option(pytestconfig):
    options = {name for name in vars(pytestconfig.option) if name.startswith("dist_")}
    listed = re.findall(r"^\| `--(dist-[a-z-]+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert {name.replace("-", "_") for name in listed} == options
