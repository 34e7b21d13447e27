"""The contents of a built wheel. The other tests use an editable install, which hides omissions in setup.cfg."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import sb3_nr

ROOT = Path(__file__).parents[2]


def test_wheel_contains_every_package_file_and_the_hook(tmp_path):
    for directory in ("sb3_nr", "zoo_configs"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected_files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build_code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_code], cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").glob(f"sb3_nr-{sb3_nr.__version__}-*.whl")
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    installed_prefixes = {"zoo_configs/": "sb3_nr/zoo_configs/", "sb3_nr/zoo/hook/": "_sb3_nr_hook/"}
    for source_prefix, installed_prefix in installed_prefixes.items():
        expected_files = {name.replace(source_prefix, installed_prefix) for name in expected_files}
    assert wheel_files == expected_files | {"sb3_nr.pth", "sb3_nr.start"}
