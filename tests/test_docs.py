"""The numbers in each method's walk through a step, and the links between the pages."""

import doctest
import re

import pytest
from helpers import ROOT
from jobs import SCRIPTS


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_step_by_hand(script):
    blocks = re.findall(r"```pycon\n(.*?)```", (ROOT / f"docs/{script}.md").read_text(), re.DOTALL)
    test = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, script, f"docs/{script}.md", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert (failed, attempted > 5) == (0, True)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if heading:
                titles = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], page
