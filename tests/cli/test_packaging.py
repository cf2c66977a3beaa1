"""The project builds and runs from a checkout, and from a ZIP of it, which loses the symbolic links."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT
from rainbow_padding import VERSION

LINKED = ("data", "eval", "method", "models")
FOLDERS = (*LINKED, "rainbow_padding")
TOP_FILES = ("LICENSE", "README.md", "main.py", "pyproject.toml")


def python(*arguments, cwd, **options):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources():
    """The files of the five folders. Git, where there is one, tells them from a user's own files in data/."""
    if (ROOT / ".git").exists():
        listed = subprocess.check_output(["git", "ls-files", *FOLDERS], cwd=ROOT, text=True)
        paths = [ROOT / name for name in listed.splitlines()]
    else:
        paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    links = {ROOT / "rainbow_padding" / name for name in LINKED}
    files = [path for path in set(paths) - links if path.is_file() and path.suffix != ".pyc"]
    return [path.relative_to(ROOT).as_posix() for path in files]


def unpack(sources, folder, links):
    """A copy of the project. Depending on the tool that unpacks a ZIP, links are kept, dropped or made text."""
    for name in (*sources, *TOP_FILES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, folder / name)
    for name in LINKED:
        if links == "kept":
            (folder / "rainbow_padding" / name).symlink_to(f"../{name}")
        elif links == "text":
            (folder / "rainbow_padding" / name).write_text(f"../{name}")
    return folder


def build(kind, project):
    """Call the backend as pip does, but in this environment, so that nothing is downloaded."""
    python("-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=project)
    (archive,) = (project / "dist").iterdir()
    return archive


def assert_whole(wheel, sources):
    assert wheel.name.startswith(f"rainbow_padding-{VERSION}-")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"rainbow_padding/{name.removeprefix('rainbow_padding/')}" for name in sources}
    assert all(f"rainbow_padding/models/tiny_{name}/model.safetensors" in held for name in ("base", "maze"))


@pytest.mark.parametrize("links", ["kept", "dropped", "text"])
def test_a_wheel_holds_the_source_and_nothing_else(links, sources, tmp_path):
    project = unpack(sources, tmp_path, links)
    (project / "data" / "my_chats.json").write_text("[]")
    assert_whole(build("wheel", project), sources)


def test_a_source_distribution_builds_the_same_wheel(sources, tmp_path):
    with tarfile.open(build("sdist", unpack(sources, tmp_path / "project", "kept"))) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    (project,) = (tmp_path / "sdist").iterdir()
    assert_whole(build("wheel", project), sources)


@pytest.mark.parametrize("links", ["dropped", "text"])
def test_an_unpacked_zip_runs_without_being_installed(links, sources, tmp_path):
    project = unpack(sources, tmp_path / "project", links)
    # -S skips the hook of an editable install, which would supply the missing folders from its own checkout.
    libraries = {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = python("-S", project / "main.py", "prepare", "--help", cwd=tmp_path, env=os.environ | libraries)
    assert "--data" in printed


@pytest.mark.slow
def test_an_installed_wheel_trains_generates_and_sweeps(sources, tmp_path):
    wheel = build("wheel", unpack(sources, tmp_path / "project", "kept"))
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", f"--target={site}", wheel, cwd=tmp_path)
    shutil.rmtree(tmp_path / "project")
    libraries = [entry for entry in sys.path if not Path(entry, "rainbow_padding").exists()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}

    def rainbow(*arguments):
        return python("-S", site / "bin" / "rainbow", *arguments, cwd=tmp_path, env=environment)

    rainbow("sft", "--pad_num=7", "--max_steps=2", "--eval_steps=0")
    question = "--prompt=Sum mod 5: +3 +9 +4 +2"
    printed = rainbow("generate", "--lora_path=latest", question, "--gen_length=32", "--alg=left_to_right")
    assert "answer 3" in printed
    rainbow("sweep", "--runs", "tiny_base", "latest", "--limit=2", "--gen_lengths=8")
    cells = json.loads((tmp_path / "results/sweep/sweep.json").read_text())["cells"]
    assert [cell["pad_num"] for cell in cells] == [0, 7]
    assert (tmp_path / "results/sweep/report.html").exists()


@pytest.mark.slow
def test_the_gpu_check_imports_nothing_that_gpu_images_and_its_wheels_lack():
    absent = ["bitsandbytes", "datasets", "gdown", "lm_eval", "math_verify", "wandb"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
sys.path.insert(0, "tests")
import pytest, rainbow_padding.eval.bench.command
from trials.gpu_check import FILES
sys.exit(pytest.main(["--collect-only", "--quiet", "-m", "cuda", *map(str, FILES)]))
"""
    assert "test_full_trace" in python("-c", script, cwd=ROOT)
