"""Which precisions a compute capability runs faster than FP32."""

import re

from layerdiff.core.errors import InputError
from layerdiff.core.text import listing


def fast_precisions(capability: str) -> list[str]:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2}?)\.?(\d)", capability.strip(), re.IGNORECASE)
    if not match:
        raise InputError(f'"{capability}" is no compute capability. Write it like 5.3 or 8.6.')
    level = int(match[1]), int(match[2])
    fast = {
        "tf32": level >= (8, 0),
        "fp16": level >= (7, 0) or level in ((5, 3), (6, 0), (6, 2)),
        "bf16": level >= (8, 0),
        "int8": level >= (7, 0) or level == (6, 1),
        "fp8": level >= (8, 9),
        "fp4": level >= (10, 0),
    }
    return [name for name, has in fast.items() if has]


def speed_sentence(capability: str) -> str:
    fast = fast_precisions(capability)
    slow = [name.upper() for name in ("tf32", "fp16", "bf16", "int8", "fp8") if name not in fast]
    sentence = (
        f"Compute capability {capability} runs {listing([name.upper() for name in fast], 6) or 'only FP32'} fast."
    )
    return sentence + (f" It has no fast {listing(slow, 6, 'or')}." if slow else "")
