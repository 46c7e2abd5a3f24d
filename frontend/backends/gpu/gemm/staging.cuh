// The layout in which epilogues stage 16-bit operands: buffers of 16 rows by 64 columns.
#pragma once

constexpr int SUBTILE_BYTES = 16 * 128;

// The offset of 8 columns. These 16-byte units are swizzled, so neither rows nor columns have bank conflicts.
DEVICE u32 staged_offset(u32 buffer, u32 row, u32 n8) { return buffer * SUBTILE_BYTES + row * 128 + (n8 ^ row % 8) * 16; }
