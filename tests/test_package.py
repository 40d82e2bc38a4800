"""The package as users get it: a wheel or a git URL, installed and run far from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import EXAMPLE, ROOT, read_h5


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("model", "server"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_a_wheel_built_from_a_git_url_holds_every_file_and_runs_offline(source, tmp_path):
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "core.compression=0",
    ]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
        subprocess.run([*git, *step], check=True)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, f"git+{source.as_uri()}"],
        check=True,
    )
    (wheel,) = tmp_path.glob("lozenge-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = (path for name in ("model", "server") for path in (source / name).rglob("*") if path.is_file())
    assert packed == {f"lozenge/{path.relative_to(source).as_posix()}" for path in files}

    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", site, wheel], check=True)
    env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    subprocess.run(
        [sys.executable, site / "bin" / "lozenge", "embed", EXAMPLE, "-o", "out.h5"],
        cwd=tmp_path,
        env=env,
        check=True,
    )
    assert [rows.shape[1] for rows in read_h5(tmp_path / "out.h5").values()] == [480] * 6
    assert list(site.glob("lozenge/model/kernels/__pycache__/*.nbi")), (
        "the installed copy ran, and cached its kernels"
    )
