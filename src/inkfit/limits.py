"""Limits on the size of inputs. docs/data.md lists these for users."""

MAX_IMAGE_PIXELS = 120_000_000
MAX_PHOTO_PIXELS = 250_000_000  # JPEG and HEIC, in which phones save 200 megapixels
MAX_PAGES = 2_000
MAX_SPREADSHEET_PAGES = 2_000  # their cells and images stay in memory until it is written
MAX_IMAGE_BYTES = 512 << 20
MAX_UNPACKED_BYTES = 16 << 30
MAX_ENTRIES = 2_000_000
MAX_CLASSES = 20_000
MAX_IMAGES = 20_000_000
MAX_TABLE_LINE_BYTES = 16 << 20
MAX_MODEL_BYTES = 1 << 30
MAX_COMPONENTS = 20_000
MAX_CELLS = 10_000  # on a page
MAX_UPLOAD_BYTES = 40 << 20
