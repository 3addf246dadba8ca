"""The browser assets that the studio and the exported page share."""

import json
from pathlib import Path

from inkfit.i18n import LANGUAGES, load_catalog

SHARED_DIRECTORY = Path(__file__).parent / "static"
CATALOG_FILE = "catalog.js"  # imported by i18n.js


def build_catalog_module(*prefixes: str) -> bytes:
    """Generate `CATALOG_FILE`: each language's templates whose code has one of `prefixes`."""
    catalogs = {
        language: {
            code: template
            for code, template in load_catalog(language).items()
            if code.startswith(prefixes)
        }
        for language in LANGUAGES
    }
    return (
        f"export const CATALOGS = {json.dumps(catalogs, ensure_ascii=False, indent=1)};\n".encode()
    )
