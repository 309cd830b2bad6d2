"""Installed outside the checkout and without Node, the package serves the tab."""

import json
import shutil
import subprocess
import sys
import sysconfig
import urllib.request

import pytest
from support.harness import ROOT, free_port


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def repository(tmp_path):
    """The checkout's tracked files as they are now, in a repository of their own."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_the_tab_without_node(repository, spawn, tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could lead back to the checkout.
    tools, home = tmp_path / "tools", tmp_path / "environment"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    run(sys.executable, "-m", "venv", "--without-pip", home)
    packages = next(home.glob("lib/*/site-packages"))
    # The dependencies are borrowed. A path file does not bring the checkout's own editable install along.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = home / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", repository, env={"PATH": str(tools)})
        (target,) = repository.glob("dist/*.whl")
    run(*pip, "--no-compile", target, env={"PATH": str(tools)})
    shutil.rmtree(repository)
    where = run(home / "bin/python", "-c", "import tb_debugger_plugin as t; print(t.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    assert "check" in run(home / "bin/tb-debugger", "--help")
    port = free_port()
    code = "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import run_main; run_main()"
    spawn(home / "bin/python", "-c", code, f"--port={port}", "--debugger_port=0", "--load_fast=false").wait_for(
        "CTRL+C"
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    listing = json.load(opener.open(f"http://localhost:{port}/data/plugins_listing"))["debugger"]
    bundle = opener.open(f"http://localhost:{port}{listing['loading_mechanism']['module_path']}").read()
    assert listing["enabled"] and bundle == (ROOT / "tb_debugger_plugin/static/index.js").read_bytes()
    assert opener.open(f"http://localhost:{port}/data/plugin/debugger/matcher.js").read()
