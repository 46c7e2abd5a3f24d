// What a summary says of a block of a mask; see MaskSummary in ops/attention/masks.py.
#pragma once

constexpr int BLOCK = 32;  // queries, and keys
enum Flag { HAS_VISIBLE = 1, HAS_HIDDEN = 2, IS_BIASED = 4 };
