"""Install inkfit into a new environment outside the checkout, and smoke-test it there.

python scripts/check_install.py --uv UV          builds and installs the wheel
python scripts/check_install.py --uv UV --git    installs the last commit from a git URL
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--uv", default="uv", help="the uv executable")
    parser.add_argument("--git", action="store_true", help="install from a git URL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        bin_directory = work_directory / "bin"
        environment = os.environ | {
            "UV_TOOL_DIR": temporary_directory,
            "UV_TOOL_BIN_DIR": str(bin_directory),
        }

        def run_uv(*arguments):
            subprocess.run([options.uv, "--quiet", *arguments], env=environment, check=True)

        def run_program(program, *arguments):
            command = [bin_directory / program, *arguments]
            return subprocess.run(
                command, cwd=work_directory, check=True, stdout=subprocess.PIPE, text=True
            ).stdout

        if options.git:
            package = f"git+{ROOT.as_uri()}"
        else:
            # uv builds the wheel from the sdist, so a stale build/ directory has no effect.
            run_uv("build", "--out-dir", work_directory, ROOT)
            [package] = work_directory.glob("inkfit-*.whl")
        run_uv("tool", "install", "--python", sys.executable, "--compile-bytecode", package)

        seven = ROOT / "examples/seven.png"
        run_program("inkfit", "train", "mnist", "--recipe", "quick", "--out", "quick")
        for model in ("quick", "digits"):
            assert '"label": "7"' in run_program("inkfit", "predict", model, seven, "--json")
        assert '"text": "7"' in run_program(
            "inkfit", "read", seven, "--json", "--out", "seven.xlsx"
        )
        (work_directory / "custom/7").mkdir(parents=True)
        shutil.copy(seven, work_directory / "custom/7")
        run_program("inkfit", "train", "custom", "--from", "digits", "--recipe", "quick")
        run_program(
            "inkfit", "export", "quick", "--to", "script", "--language", "ko", "--out", "train.py"
        )
        compile((work_directory / "train.py").read_bytes(), "train.py", "exec")
        run_program("inkfit", "export", "digits", "--to", "web", "--out", "site")
        assert all(
            (work_directory / "site" / name).is_file()
            for name in ("index.html", "page.js", "pad.js")
        )
        run_program("inkfit", "train", ROOT / "tests/fixtures/shapes.npz", "--epochs", "1")
        assert (
            work_directory / run_program("inkfit", "report", "quick", "--language", "ko").strip()
        ).is_file()
        command = [bin_directory / "inkfit", "studio", "--no-browser", "--port", "0"]
        with subprocess.Popen(
            command, cwd=work_directory, stderr=subprocess.PIPE, text=True
        ) as studio:
            try:
                url = next(
                    match[0] for line in studio.stderr if (match := re.search(r"http\S+", line))
                )
                fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
                assert b"inkfit studio" in fetch(url).read()
                predict_url = url.replace("?", "api/predict?")  # the query holds the token
                assert b'"label":"7"' in fetch(predict_url, seven.read_bytes()).read()
            finally:
                studio.terminate()
    print("train, predict, read, export, report and studio work from a fresh install")


if __name__ == "__main__":
    main()
