"""The package as users get it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.production.conftest import reviewing
from tests.support import proxy as launcher
from tests.support.models import SMALL_MODEL

ROOT = Path(__file__).parents[2]
UV = [Path(sys.executable).with_name("uv"), "--system-certs", "--quiet"]
NO_COMPILER = {"CC": "/absent/cc"}


def run(*command, cwd=None, env=None):
    subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), check=True, timeout=3000)


@pytest.fixture
def repository(tmp_path_factory):
    """The working tree, committed. A new one each time, since uv keeps what it has built from a URL."""
    folder = tmp_path_factory.mktemp("repository")
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in (name for name in listed.decode().split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        run("git", *words, cwd=folder)
    return folder


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        path.parent.relative_to(ROOT)
        for tree in ("agentspec", "adapters", "policies")
        for path in (ROOT / tree).rglob("__init__.py")
    ]
    assert sorted(listed) == sorted(
        ".".join(("agentspec", *path.parts)).replace("agentspec.agentspec", "agentspec") for path in found
    )


@pytest.mark.parametrize(
    ("source", "local", "compiler", "lowest"),
    [
        ("wheel", False, False, True),
        pytest.param("git", False, False, False, marks=pytest.mark.slow),
        pytest.param("sdist", False, False, False, marks=pytest.mark.slow),
        pytest.param("wheel", True, True, True, marks=pytest.mark.installs_torch),
        pytest.param("sdist", True, False, False, marks=pytest.mark.installs_torch),
        pytest.param("git", True, True, False, marks=pytest.mark.installs_torch),
    ],
)
def test_it_installs_and_serves(tmp_path, repository, models, ask, http, monkeypatch, source, local, compiler, lowest):
    env, place = {} if compiler else NO_COMPILER, f"git+{repository.as_uri()}"
    if source != "git":  # the wheel is built from the sdist
        run(*UV, "build", *["--sdist"] * (source == "sdist"), "--out-dir", tmp_path / "dist", cwd=repository, env=env)
        place = next((tmp_path / "dist").glob("*.whl" if source == "wheel" else "*.tar.gz")).as_uri()
    run(*UV, "venv", "--python", os.environ.get("INSTALL_PYTHON", sys.executable), tmp_path / "venv")
    (tmp_path / "wanted.txt").write_text(
        "\n".join([f"agentspec-proxy{'[local]' * local} @ {place}", *lowest * ranges(local)])
    )
    options = ["--python", tmp_path / "venv", "--resolution", "lowest-direct" if lowest else "highest"]
    run(*UV, "pip", "install", *options, "-r", "wanted.txt", cwd=tmp_path, env=env)

    monkeypatch.setattr(launcher, "COMMAND", [tmp_path / "venv/bin/agentspec", "serve"])
    config = reviewing(models.server.url) + f'[models.m]\nkind = "local"\nmodel = "{SMALL_MODEL}"\n' * local
    with launcher.serving(tmp_path, config) as proxy:
        for client in ("chat", "responses", "messages"):
            assert ask(proxy, client=client, stream=True).headers["x-agentspec-path"] == "accepted"
        assert "agentspec_turns_total" in http.get(f"{proxy.url}/metrics").text
        assert "Net time saved" in http.get(f"{proxy.url}/dashboard").text
        if local:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            assert "Paris" in ask(proxy, "m", messages=question, temperature=0, max_tokens=12).text
            assert ("int8" in proxy.log.read_text(), "were not built" in proxy.log.read_text()) == (
                compiler,
                not compiler,
            )
    assert "Traceback" not in proxy.log.read_text()
    assert bool(list((tmp_path / "venv").glob("lib/*/site-packages/torch"))) == local


def ranges(local):
    """Named directly, since only those are held to their lowest versions."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + project["optional-dependencies"]["local"] * local
