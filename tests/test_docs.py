"""Every example in the manual runs, and prints what the manual shows."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib import pyplot

from formreg.cli import main
from tests.contract.operations_table import PAGE_PATH, TABLE_PATTERN, build_operations_table

PROJECT_ROOT = Path(__file__).parent.parent


def extract_code_blocks(page, language):
    """Return the fenced code blocks of `language` in the Markdown file `page`."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text("utf-8"))


@pytest.fixture(autouse=True)
def temporary_docs_copy(tmp_path, monkeypatch):
    """Run each test in a temporary directory that contains a copy of docs/."""
    shutil.copytree(PROJECT_ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(PROJECT_ROOT.glob("docs/*.md")) if extract_code_blocks(page, "pycon")],
    ids=lambda page: page.name,
)
def test_python_examples_print_documented_output(page):
    source = re.sub(r"(?m)^$(?=\n.)", "<BLANKLINE>", "".join(extract_code_blocks(page, "pycon")))
    test = doctest.DocTestParser().get_doctest(source, {}, page.name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test).failed == 0


def test_readme_example_matches_quickstart_and_its_output(capsys):
    readme = PROJECT_ROOT / "README.md"
    examples = extract_code_blocks(readme, "python")
    assert examples[0] == Path("docs/quickstart.py").read_text("utf-8")
    exec("".join(examples), {})
    assert [capsys.readouterr().out] == extract_code_blocks(readme, "text")
    assert Path("effects.png").exists()


def test_documented_commands_exit_successfully():
    for line in extract_code_blocks(PROJECT_ROOT / "docs" / "command-line.md", "sh")[
        0
    ].splitlines():
        assert CliRunner().invoke(main, shlex.split(line)[1:]).exit_code == 0, line


def test_operations_table_is_current():
    assert TABLE_PATTERN.findall(PAGE_PATH.read_text("utf-8")) == [build_operations_table()]


def test_link_targets_exist():
    for page in [PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md")]:
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for target in re.findall(r"\]\(([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
