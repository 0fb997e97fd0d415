import pytest
from markdown_it import MarkdownIt

from ci.build.links import Links
from ci.build.source import ROOT, Source, unpack_sdist
from ci.steps import ReleaseError
from ci.toml import read_toml

LINKS = Links("https://a.test/us/it", "v1.0")
FILES = "https://a.test/us/it/blob/v1.0/"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[`a`](./docs/a.md#b "c")', f'[`a`]({FILES}docs/a.md#b "c")'),
        ("[![a](a.png)](/LICENSE)", f"[![a]({FILES.replace('blob', 'raw')}a.png)]({FILES}LICENSE)"),
        ("[a](#b) [c](https://b.test/d) [e](mailto:f@b.test)\n[^1]: note", None),
        ("`calls[0](x)` and ``a`[0](x)``\n\n```python\ncalls[0](x)\n\n`\n```\n", None),
    ],
)
def test_only_relative_links_change(text, expected):
    assert LINKS.made_absolute(text) == (expected or text)


def test_every_link_of_the_readme_works_on_an_index(tmp_path):
    source = Source(ROOT, Source.read().version, repository=LINKS.repository)
    sdist = source.build_sdist(tmp_path)
    readme = (unpack_sdist(sdist, tmp_path) / "PKG-INFO").read_text().partition("\n\n")[2]
    blocks = MarkdownIt().parse(readme.replace(f"/{source.tag}/", "/v1.0/"))
    inline = [token for block in blocks for token in block.children or ()]
    targets = [token.attrs["href"] for token in inline if token.type == "link_open"]
    assert targets and all(target.startswith(("https://", "#")) for target in targets)
    ours = (each.removeprefix(FILES).partition("#")[0] for each in targets if FILES in each)
    assert not [path for path in ours if not (ROOT / path).exists()]


def test_the_address_is_the_projects_own_or_else_the_workflows(tmp_path, monkeypatch):
    def read(text=""):
        (tmp_path / "pyproject.toml").write_text(f'[project]\nversion = "1.0"\n{text}')
        return Source.read(tmp_path).links

    def urls():
        LINKS.write_into(tmp_path / "pyproject.toml")
        return read_toml(tmp_path / "pyproject.toml")["project"]["urls"]

    assert read() is None
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://a.test")
    monkeypatch.setenv("GITHUB_REPOSITORY", "us/it")
    assert read() == LINKS and urls()["Changelog"] == f"{FILES}CHANGELOG.md"
    assert read('urls.Source = "https://b.test/c/d.git"').repository == "https://b.test/c/d"
    assert list(urls()) == ["Source"]
    for bad in ("git@b.test:c/d", "https://me:hidden@b.test/c/d", "https://b.test/c d"):
        with pytest.raises(
            ReleaseError, match=r"^the repository's address must have the form \S+$"
        ):
            read(f'urls.Source = "{bad}"')
