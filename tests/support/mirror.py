"""Run tests under `pytorch_lightning`: on a copy of the project, in whose tests and examples the imports are renamed.

The arguments go to pytest. Without a path among them, every fourth test in `SHARE` runs.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RENAMED = {
    r"\bimport lightning as\b": "import pytorch_lightning as",
    r"\bL\.pytorch\.": "L.",
    r"\blightning\.pytorch\b": "pytorch_lightning",
    r"\blightning\.fabric\b": "lightning_fabric",
}
# What depends most on the package: Lightning's own callbacks, loggers, strategies, launchers and CLI.
_RESUMES = ("", "_last", "_processes", "_ranks", "_recipes", "_records", "_shards", "_trackers")
SHARE = [f"tests/callbacks/test_auto_resume{name}.py" for name in _RESUMES]
SHARE += ["tests/callbacks/test_ema.py", "tests/callbacks/test_resume_check.py", "tests/test_cli.py"]


def copy_project(folder):
    for name in ("lightning_extras", "tests", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.iterdir():
        if not (folder / path.name).exists() and path.name not in (".git", ".pytest_cache", "__pycache__"):
            (shutil.copy if path.is_file() else lambda source, link: link.symlink_to(source))(path, folder / path.name)
    for path in [*(folder / "tests").rglob("*"), *(folder / "examples").rglob("*")]:
        if path.suffix in (".py", ".yaml"):
            text = before = path.read_text(encoding="utf-8")
            for old, new in RENAMED.items():
                text = re.sub(old, new, text)
            if text != before:
                path.write_text(text, encoding="utf-8")


def main(arguments):
    has_path = any(argument.startswith("tests") for argument in arguments)
    with tempfile.TemporaryDirectory() as folder:
        copy_project(Path(folder))
        command = [sys.executable, "-m", "pytest", *arguments, *([] if has_path else ["--every=4", *SHARE])]
        return subprocess.call(command, cwd=folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
