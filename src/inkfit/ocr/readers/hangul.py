"""Reading Korean: the Hangul model's jamo, decoded with a prior over syllables."""

import math
import re
import unicodedata
from collections import defaultdict

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.imaging.segmentation import UNREADABLE_TEXT
from inkfit.ocr.readers.ctc import decode_beam_search
from inkfit.ocr.readers.line_models import HANGUL_MODEL

# The 2,350 syllables of KS X 1001.
SYLLABLES = bytes(
    byte for row in range(0xB0, 0xC9) for column in range(0xA1, 0xFF) for byte in (row, column)
).decode("euc-kr")
SURNAMES = (
    "김이박최정강조윤장임한오서신권황안송전홍유고문양손배"
    "백허남심노하곽성차주우구민류나진지엄채원천방공현함변염"
)
COMMON_SYLLABLES = SURNAMES + (
    "가각간감개거건검결경계과관교국군규그근금기길내년다단담당대도동두드등라란람래량력련령로록"
    "료률리린림마만말매면명모목무물미바반발범법별병보복본봉부분비빈사산상새생석선설세소속수숙"
    "순슬승시식실아액야약어업에여역연열영예온완외요용욱운웅월위육율은을음응의인일입자작재저적"
    "점제종준중증직찬참창책철청체초총추출치타태택토통퇴트특파판평포표품필학합항해행향혁형혜호"
    "화확환회효후훈휘희번호일자명수"
)

# The model predicts each jamo independently, so it proposes syllables that Korean does not use.
_WEIGHTS = dict.fromkeys(SYLLABLES, 0.2) | dict.fromkeys(COMMON_SYLLABLES, 1.0)
_UNUSED_SYLLABLE_WEIGHT = 0.01
_GAMMAS = 1.3, 2.2


def read_hangul(ink: Array, text_height: float) -> tuple[str, float]:
    """The most probable text whose jamo form whole syllables, and its probability."""
    # Blur fills the gaps between small strokes, and a higher gamma opens them again.
    variants = (255 * (ink / 255).astype(np.float32) ** gamma for gamma in _GAMMAS)
    steps = np.mean([HANGUL_MODEL.predict(variant, text_height) for variant in variants], axis=0)
    scores: dict[str, float] = defaultdict(float)
    valid_probability = 0.0
    for jamo, probability in decode_beam_search(steps, HANGUL_MODEL.alphabet).items():
        text = unicodedata.normalize("NFC", jamo).strip()
        syllables = re.findall("[가-힣]", text)
        if syllables and not re.search("[\u1100-\u11ff]", text):
            prior = math.prod(_WEIGHTS.get(s, _UNUSED_SYLLABLE_WEIGHT) for s in syllables)
            scores[text] += prior * probability
            valid_probability += probability
    if not scores:
        return UNREADABLE_TEXT, 0.0
    best = max(scores, key=scores.__getitem__)
    best_score = sum(s for t, s in scores.items() if t.replace(" ", "") == best.replace(" ", ""))
    return best, valid_probability * best_score / sum(scores.values())
