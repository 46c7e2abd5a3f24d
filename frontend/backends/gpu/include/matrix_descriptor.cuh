// The descriptor of a wgmma operand in shared memory.
#pragma once

// The operand lies `start` bytes into a tile with a SWIZZLE of so many bytes. The other two are the PTX manual's leading
// and stride dimension byte offsets.
template <int SWIZZLE> DEVICE u64 matrix_descriptor(u32 tile, u32 start, u32 leading, u64 stride) {
  constexpr u64 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  const u32 low = (shared_address(tile) >> 4 & 0x3FFF) + (start >> 4) + (leading >> 4 << 16);
  return low | stride >> 4 << 32 | MODE << 62;
}
