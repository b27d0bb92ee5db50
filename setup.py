"""Installs the zoo's start-up hook beside the package. The metadata is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable install ships only what is in install_lib. The hook is a copy, so it outlives a moved checkout.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        self.copy_file("sb3_dqv/zoo/hook.py", str(folder / "_sb3_dqv_hook.py"))
        (folder / "sb3_dqv_zoo.pth").write_text("import _sb3_dqv_hook; _sb3_dqv_hook.install()\n")


setup(cmdclass={"build_py": BuildWithHook})
