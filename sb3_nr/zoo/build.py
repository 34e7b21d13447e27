"""The build command that installs the import hook. Setuptools loads this file by path, so it must not import sb3_nr."""

from pathlib import Path

from setuptools.command.build_py import build_py

# Python 3.15 runs the `.start` file (PEP 829) and skips the `.pth` file of the same stem.
# The lower-case stem sorts after setuptools' `__editable__` file, which has to run first.
STARTUP_FILES = {
    "sb3_nr.pth": "import _sb3_nr_hook; _sb3_nr_hook.install()\n",
    "sb3_nr.start": "_sb3_nr_hook:install\n",
}


class BuildWithHook(build_py):
    """Setuptools' `build_py`, which also adds the startup files to the top level of the wheel."""

    def run(self) -> None:
        """Build the packages, and write `STARTUP_FILES`."""
        super().run()
        # An editable build discards `build_lib`.
        install_command = self.get_finalized_command("install")
        output_directory = Path(install_command.install_lib if self.editable_mode else self.build_lib)
        output_directory.mkdir(parents=True, exist_ok=True)
        for name, contents in STARTUP_FILES.items():
            (output_directory / name).write_text(contents, encoding="utf-8")
