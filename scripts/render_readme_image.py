"""Render docs/read.jpg: a synthetic mark sheet beside the workbook that inkfit reads from it.

python -m scripts.render_readme_image    needs LibreOffice's `soffice` to render the workbook
"""

import subprocess
import tempfile
from pathlib import Path

import openpyxl
import pypdfium2
from PIL import Image, ImageOps

import inkfit
from testkit.sheets import compose_sheet

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs/read.jpg"
HEIGHT, GAP, MARGIN = 380, 24, 70


def render_workbook(path):
    """Render a workbook's first sheet as an image, with its grid lines and headings."""
    workbook = openpyxl.load_workbook(path)
    workbook.active.print_options.gridLines = workbook.active.print_options.headings = True
    workbook.save(path)
    command = ["soffice", "--headless", "--convert-to", "pdf", path.name]
    subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    with pypdfium2.PdfDocument(path.with_suffix(".pdf")) as pdf:
        page = pdf[0].render(scale=4).to_pil().convert("RGB")
    return page.crop(ImageOps.invert(page).getbbox())


def main():
    camera = {"tilt": 3, "perspective": 0.05, "shadow": 0.15, "desk": True}
    sheet = compose_sheet(1, 8, 4, headings=True, decimals=0.2, blanks=0.05, **camera)
    photo = sheet.photo[MARGIN:-MARGIN, MARGIN:-MARGIN]  # crop most of the desk
    pages = inkfit.read(photo)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workbook = render_workbook(
            inkfit.save_spreadsheet(pages, Path(temporary_directory, "marks.xlsx"))
        )
    left, right = (
        ImageOps.contain(panel, (9 * HEIGHT, HEIGHT), Image.Resampling.LANCZOS)
        for panel in (Image.fromarray(photo), workbook)
    )
    combined = Image.new("RGB", (left.width + GAP + right.width, HEIGHT), "white")
    combined.paste(left)
    combined.paste(right, (left.width + GAP, 0))
    combined.save(OUTPUT_PATH, quality=85, optimize=True)
    print(f"Saved {OUTPUT_PATH}. Expected cells: {sheet.grid}")


if __name__ == "__main__":
    main()
