"""The layout's thresholds. Lengths are in units of the page's text height."""

# Writing
MIN_SYMBOL_HEIGHT = 0.45  # anything lower is a point, a sign or a fragment
MAX_SYMBOL_HEIGHT = 1.8  # anything taller may belong to two lines
MIN_STROKE_HEIGHT = 0.8  # of a 1; the dashes of a rule are shorter
MIN_DASH_WIDTH = 0.3
MAX_SYMBOL_WIDTH = 1.1
MAX_SYLLABLE_HEIGHT = 1.4  # of a symbol whose parts are stacked
FRAGMENT_GAP = 0.15  # between those parts
MAX_SIGN_HEIGHT, MAX_SIGN_WIDTH, MAX_COMMA_WIDTH = 0.55, 1.5, 0.45
MAX_SIGN_OFFSET = 0.2  # above or below its word
MAX_MINOR_LINE_OFFSET = 1.2  # from a superscript or a correction to its row
DETECTION_MARGIN = 0.3  # the detector marks only the core of a line

# Crops
CONTEXT_MARGIN = 1.2  # around a word; a line that reaches as far is not part of the word
INK_REACH = 0.6, 0.3, 0.6, 0.4  # beyond a word's left, top, right and bottom
CROP_MARGIN = 0.2  # of the page around the ink
MAX_CROP_GAP = 0.6  # the recognizer invents symbols in wider gaps

# Horizontal gaps
TOUCHING_GAP = 0.25  # a rule through a narrower gap cuts a number
WORD_GAP = 0.5  # a narrower gap is inside a word
COLUMN_GAP = 0.75  # a wider gap may separate two columns
SPACE_GAP = 0.9  # in a line, a narrower gap is never a space
RULED_COLUMN_GAP = 1.2  # as COLUMN_GAP, between two rules
CERTAIN_GAP = 1.6  # a wider gap is always a space
SNAP_DISTANCE = 1.2  # from a column boundary to the gap at which a crowded row is split
MIN_PROSE_WIDTH = 5
MIN_CROWDED_WIDTH = 4  # a narrower word is never several numbers
MAX_NUMBER_WIDTH = 7  # a wider word is prose, or the numbers of a crowded row

# Rules
MIN_RULE_LENGTH = 1.3
MIN_FAINT_RULE_LENGTH = 6
LONG_STROKE_LENGTH = 4  # no stroke of a symbol is as long
MAX_RULE_THICKNESS = 0.5
RULE_OFFSET = 0.3  # between the pieces of one rule
RULE_GAP = 1.2  # along a broken rule
JUNCTION_DISTANCE = 0.7  # between two rules that meet
MIN_CELL_SIDE = 0.9  # closer rules are one double rule
MIN_COLUMN_WIDTH = 1.5  # among much wider columns
MAX_BOX_SIDE = 3.2  # of a box for one character, or of a square of the paper

# Rows, as multiples of a table's row pitch
MAX_WRAPPED_PITCH = 0.72  # closer lines belong to one row
MAX_ADJACENT_PITCH = 1.3  # closer rows have no row between them
MAX_EXTENSION_PITCH = 1.6  # from a ruled table to a row outside its rules
MAX_ROW_PITCH = 2.8  # a larger distance ends a table
