"""The bundled Nanum Gothic font, which renders Korean without a system font."""

import io
import unicodedata
from pathlib import Path

FONT_FILE = Path(__file__).parent / "font" / "NanumGothic.ttf"


def subset_font(text: str) -> bytes | None:
    """A WOFF subset with the Hangul, kana and Hanja in `text`, or None if there are none."""
    characters = unicodedata.normalize("NFC", text)  # macOS stores file names as separate jamo
    code_points = {code for code in map(ord, characters) if 0x3000 <= code < 0xD800}
    if not code_points:
        return None
    from fontTools import subset
    from fontTools.ttLib import TTFont

    font, buffer = TTFont(FONT_FILE), io.BytesIO()
    options = subset.Options(hinting=False, layout_features=[])
    options.drop_tables += [tag for tag in font.keys() if tag.startswith("TSI")]  # noqa: SIM118
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=code_points)
    subsetter.subset(font)
    font.flavor = "woff"
    font.save(buffer)
    return buffer.getvalue()
