"""The manual is short, its links lead somewhere, and what it names is in the code."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

from ci import operator_table
from prefillkit import cli, ops
from tests.docs.pages import MANUAL, PAGES, ROOT, anchors, commands, links, snippets

MOST_WORDS = 22_000
SOURCES = ("src", "ops", "models", "distributed", "ci", "benchmarks", "examples")
_DIRECT_READ = re.compile(r"""(?:environ\.get\(|getenv\()"(\w+)"|environ\["(\w+)"\](?! =)""")
#: Names that reach `os.environ` through a constant.
_INDIRECT_READ = re.compile(r'"PREFILLKIT_\w+"|^\w+_VARIABLES? = .*', re.M)


def sources(*suffixes):
    files = (path for folder in SOURCES for path in (ROOT / folder).rglob("*"))
    return {path: path.read_text("utf-8") for path in files if path.suffix in suffixes}


def broken(page, targets):
    def leads_somewhere(target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors(path))

    return [target for target in targets if not leads_somewhere(target)]


def variables_read_by(text):
    names = {"".join(groups) for groups in _DIRECT_READ.findall(text)}
    if "os.environ" in text:
        names.update(re.findall(r'"(\w+)"', " ".join(_INDIRECT_READ.findall(text))))
    return names


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= MOST_WORDS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert not broken(page, links(page))


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# `A`'s b\n[1](#as-b) [2](a.md#c) ![3](d.png)\n\n| e |\n|---|\n| [4](f.md) |\n"
    )
    assert broken(page, links(page)) == ["a.md#c", "d.png", "f.md"]


def test_the_pages_that_the_code_names_exist():
    text = "".join(sources(".py", ".h", ".c", ".cpp", ".cu", ".cuh").values())
    named = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)
    assert named and not broken(ROOT / "README.md", named)


def test_the_readme_leads_to_every_page():
    readme, *others = MANUAL
    assert set(others) <= {ROOT / target.partition("#")[0] for target in links(readme)}


def test_one_page_lists_every_variable_that_the_code_reads():
    # The emulators read the variables of the tools that they imitate.
    files = sources(".py", ".h", ".cpp", ".cu", ".cuh")
    texts = (text for path, text in files.items() if "emulators" not in path.parts)
    read = {name for text in texts for name in variables_read_by(text)}
    listed = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/environment.md").read_text("utf-8")))
    assert {"PREFILLKIT_CPU_ISA", "PREFILLKIT_VLLM", "MASTER_PORT", "CI_BASE"} <= read
    assert not {name for name in read - listed if not name.startswith("GITHUB_")}
    assert not {name for name in listed - read if name.startswith("PREFILLKIT_")}


def test_the_table_of_backends_is_what_the_operators_declare():
    page = operator_table.PAGE.read_text("utf-8")
    assert page == operator_table.written_page(), "Run: python -m ci.operator_table"
    assert "| `sparse_attention` | dtype is" in page


def test_the_operators_have_the_arguments_and_defaults_shown():
    shown = {}
    for _, text in snippets(operator_table.PAGE):
        for call in ast.walk(ast.parse(text)):
            if isinstance(call, ast.Call):
                shown[call.func.id] = call
    assert set(shown) == {name for name in ops.__all__ if callable(getattr(ops, name))}
    for name, call in shown.items():
        parameters = inspect.signature(getattr(ops, name)).parameters
        assert [each.id for each in call.args] == list(parameters)[: len(call.args)]
        for keyword in call.keywords:
            default = parameters[keyword.arg].default
            expected = "..." if default is inspect.Parameter.empty else repr(default)
            assert ast.unparse(keyword.value) == expected, (name, keyword.arg)


def test_prefillkits_commands_have_the_options_shown(capsys):
    shown = [words for page in MANUAL for words in commands(page, "prefillkit ")]
    assert shown
    for _, command, *arguments in shown:
        options = {word for word in arguments if word.startswith("--") and command != "run"}
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, "--help"])
        assert options <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the release tools need Python 3.11")
def test_the_nox_sessions_exist_and_have_the_options_shown():
    from ci.release.command import _parser
    from ci.sessions.release import _SESSIONS as RELEASE_SESSIONS

    listing = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=ROOT, text=True)
    pages = (page for page in PAGES if page.name != "CHANGELOG.md")
    shown = [words[2:] for page in pages for words in commands(page, "ci/nox -s ")]
    assert shown
    for session, *arguments in shown:
        assert f" {session} ->" in listing
        if session in RELEASE_SESSIONS and arguments and "--help" not in arguments:
            _parser(session).parse_intermixed_args(arguments[1:])
