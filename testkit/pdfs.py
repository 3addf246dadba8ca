"""Writing small PDFs with text, rules, images and annotations. Coordinates are in points."""

import numpy as np

PAGE_SIZE = 300, 200
COLUMN_WIDTH, ROW_HEIGHT = 80, 30


def build_pdf(content="", annotations=(), page_entries="", image=None, unicode_map=None):
    """One page. PDFium rebuilds the missing xref.

    The fonts are /F (Helvetica), /M (Helvetica with `unicode_map` as its ToUnicode map) and
    /K (Korean, not embedded). `image` is the grey array that /Image draws.
    """
    image = np.zeros((1, 1), np.uint8) if image is None else image
    pairs = [f"<{ord(a):02x}> <{_encode_utf16(b)}>" for a, b in (unicode_map or {}).items()]
    references = " ".join(f"{9 + index} 0 R" for index in range(len(annotations)))
    helvetica = "/Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{references}]/DA(/F 12 Tf 0 g)"
        "/DR<</Font<</F 5 0 R>>>>>>>>",
        f"<</Type/Pages/Kids[3 0 R]/Count 1/MediaBox[0 0 {PAGE_SIZE[0]} {PAGE_SIZE[1]}]>>",
        f"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Annots[{references}]{page_entries}"
        f"/Resources<</Font<</F 5 0 R/M<<{helvetica}/ToUnicode 6 0 R>>/K 7 0 R>>"
        "/XObject<</Image 8 0 R>>/ExtGState<</Transparent<</ca 0>>>>>>>>",
        build_stream(content),
        f"<<{helvetica}>>",
        build_stream(f"begincmap {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"),
        "<</Type/Font/Subtype/Type0/BaseFont/HYSMyeongJo-Medium/Encoding/UniKS-UCS2-H"
        "/DescendantFonts[<</Type/Font/Subtype/CIDFontType0/BaseFont/HYSMyeongJo-Medium"
        "/CIDSystemInfo<</Registry(Adobe)/Ordering(Korea1)/Supplement 1>>/FontDescriptor"
        "<</Flags 6/Ascent 752/Descent -271/FontBBox[0 -148 1001 880]>>>>]>>",
        build_stream(
            image.tobytes().hex(),
            f"/Subtype/Image/Width {image.shape[1]}/Height {len(image)}/BitsPerComponent 8"
            "/ColorSpace/DeviceGray/Filter/ASCIIHexDecode",
        ),
        *annotations,
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


def build_stream(data, entries=""):
    return f"<<{entries}/Length {len(data)}>>\nstream\n{data}\nendstream"


def build_annotation(entries, x, y, width=60, height=20, subtype="Widget"):
    rectangle = f"{x} {y} {x + width} {y + height}"
    return f"<</Type/Annot/Subtype/{subtype}/T(at {x} {y})/Rect[{rectangle}]{entries}>>"


def encode_string(text):
    return f"<feff{_encode_utf16(text)}>"


def draw_text(text, x, y, state="", font="F", size=12):
    string = f"<{_encode_utf16(text)}>" if font == "K" else f"({text})"
    return f"q BT {state} /{font} {size} Tf {x} {y} Td {string} Tj ET Q "


def draw_image(x, y, width, height):
    return f"q {width} 0 0 {height} {x} {y} cm /Image Do Q "


def get_cell_origin(row, column):
    """Where `draw_table` starts a cell's text."""
    return 36 + COLUMN_WIDTH * column, 139 - ROW_HEIGHT * row


def draw_table(rows, **text_options):
    content = ""
    for row, texts in enumerate(rows):
        for column, text in enumerate(texts):
            x, y = get_cell_origin(row, column)
            content += f"{x - 6} {y - 9} {COLUMN_WIDTH} {ROW_HEIGHT} re S "
            content += draw_text(text, x, y, **text_options)
    return content


def _encode_utf16(text):
    return text.encode("utf-16-be").hex()
