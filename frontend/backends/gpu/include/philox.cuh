// Philox4x32. It matches ops/rng.py.
#pragma once

template <int ROUNDS> DEVICE Vec<u32, 4> philox_words(u64 key, u64 counter, u64 upper_counter) {
  Vec<u32, 4> words{u32(counter), u32(counter >> 32), u32(upper_counter), u32(upper_counter >> 32)};
#pragma unroll
  for (u32 step = 0; step < ROUNDS; ++step) {
    const u64 first = words[0] * 0xD2511F53ull, second = words[2] * 0xCD9E8D57ull;
    const u32 low_key = u32(key) + step * 0x9E3779B9u, high_key = u32(key >> 32) + step * 0xBB67AE85u;
    words = {u32(second >> 32) ^ words[1] ^ low_key, u32(second), u32(first >> 32) ^ words[3] ^ high_key, u32(first)};
  }
  return words;
}

// Four uniform floats in [0, 1).
DEVICE Vec<float, 4> philox(u64 key, u64 counter, u64 upper_counter) {
  const Vec<u32, 4> words = philox_words<10>(key, counter, upper_counter);
  Vec<float, 4> numbers;
#pragma unroll
  for (int i = 0; i < 4; ++i) numbers[i] = (words[i] >> 8) * 0x1p-24f;
  return numbers;
}

DEVICE float pick(const Vec<float, 4>& block, int word) {
  return word == 0 ? block[0] : word == 1 ? block[1] : word == 2 ? block[2] : block[3];
}
