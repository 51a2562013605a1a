"""Packaging: dependency bounds, and installs that work outside the checkout."""

import json
import re
import shutil
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from minigpt import compare
from tests.support.api_client import ApiClient
from tests.support.processes import ROOT, check_output, copy_checkout, start_server


def test_requirements_txt_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ranges = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    assert {r.name for r in requirements} == ranges.keys()
    for requirement in requirements:
        allowed, (first, *_) = ranges[requirement.name], requirement.specifier
        pinned = first.operator == "==" and first.version in allowed
        assert pinned or requirement.specifier == allowed
        # Without a bound, users would get versions that the dev extras keep out of our tests.
        assert any(spec.operator == "<" for spec in allowed)


def get_allowed_versions(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (allowed,) = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == name)
    return allowed


def get_tested_version(end, name):
    """The version that `make test-versions` installs. `end` is OLDEST or NEWEST."""
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    return re.search(rf"^{end} :=.* {name}==(\S+)", makefile, re.MULTILINE)[1]


@pytest.mark.parametrize("name", ["gradio", "torch"])
def test_requirement_allows_only_tested_minor_versions(name):
    ends = 2 * [metadata.version(name)]
    if name == "torch":
        ends = [get_tested_version(end, name) for end in ("OLDEST", "NEWEST")]
    allowed, (oldest, newest) = get_allowed_versions(name), map(Version, ends)
    assert oldest in allowed and f"{oldest.major}.{oldest.minor - 1}.0" not in allowed
    assert newest in allowed and f"{newest.major}.{newest.minor + 1}.0" not in allowed


def test_oldest_allowed_pandas_is_the_one_that_colab_pins():
    assert get_tested_version("OLDEST", "pandas") == "2.2.3"
    assert list(get_allowed_versions("pandas").filter(["2.2.2", "2.2.3"])) == ["2.2.3"]


PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
REQUIRES_GIT = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def test_editable_install_works_in_hangul_directory_under_legacy_locale(tmp_path, legacy_locale):
    """Python 3.11 reads a .pth file in the locale's encoding, and does not start if it cannot."""
    env, encode_argument = legacy_locale
    checkout, site = (
        copy_checkout(tmp_path / encode_argument("내 폴더") / "minigpt"),
        tmp_path / "site",
    )
    check_output(*PIP_INSTALL, "--quiet", "--target", site, "-e", ".", env=env, cwd=checkout)
    code = (
        "import site, sys; site.addsitedir(sys.argv[1]); "
        "from minigpt import ASSETS; print(ascii(ASSETS.parts[-3:]))"
    )
    output = check_output(sys.executable, "-S", "-c", code, site, env=env, cwd=checkout.parent)
    assert output.strip() == ascii(("내 폴더", "minigpt", "assets"))


@pytest.mark.subprocess
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=REQUIRES_GIT)])
def test_installed_package_works_from_any_directory(tmp_path, korean, source):
    checkout, site, working_directory = (
        tmp_path / "copy",
        tmp_path / "설치 폴더",
        tmp_path / "다른 곳",
    )
    copy_checkout(checkout)
    working_directory.mkdir()
    if source == "wheel":
        check_output(
            sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout
        )
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
            check_output(*git, *arguments)
        target = f"git+{checkout.as_uri()}"
    check_output(*PIP_INSTALL, "--target", site, target)
    shutil.rmtree(checkout, ignore_errors=True)

    assert all((site / p.relative_to(ROOT)).is_file() for p in ROOT.glob("minigpt/**/*.py"))
    assert all((site / "minigpt" / p.relative_to(ROOT)).exists() for p in ROOT.glob("assets/**/*"))

    process_options = {"env": {"PYTHONPATH": str(site)}, "cwd": working_directory}
    code = "from minigpt import ASSETS; print(ASSETS.parts[-3].encode().hex())"
    assert (
        check_output(sys.executable, "-c", code, **process_options).strip()
        == site.name.encode().hex()
    )
    minigpt = shutil.which("minigpt", path=site / "bin")
    version = check_output(minigpt, "--version", **process_options).strip()
    assert (site / f"minigpt_playground-{version}.dist-info").is_dir()
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    output = check_output(
        minigpt, "compare", "봄", "--model", "korean", "--format", "json", **process_options
    )
    assert [record["text"] for record in json.loads(output)] == list(compare(korean, "봄").text)
    with start_server(command=[minigpt, "serve"], **process_options) as server:
        api_client = ApiClient(server.url)
        assert "export function update" in api_client.http.get(f"{server.url}/js/store.js").text
        for model in ("shakespeare", "korean"):
            assert "<tr" in api_client.call("stream_completions", {"model": model})["ratings"]
