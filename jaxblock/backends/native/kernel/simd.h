// All that differs between instruction sets. The rest uses the compiler's generic vectors.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace jaxblock {

#ifdef JAXBLOCK_AVX2
using Register = __m256i;
constexpr int kLanes = 8, kTileVectors = 2;
#define JAXBLOCK_MM(name) _mm256_##name
#else
using Register = __m512i;
constexpr int kLanes = 16, kTileVectors = 4;
#define JAXBLOCK_MM(name) _mm512_##name
#endif

#ifdef JAXBLOCK_AVX512_VNNI
// vpdpbusd adds four products of an unsigned and a signed byte, so pixels are staged plus 128.
using Staged = uint8_t;
constexpr int kStagedOffset = 128;
#else
// The older product of bytes saturates its pairs to 16 bits, so both operands are widened instead.
using Staged = int16_t;
constexpr int kStagedOffset = 0;
#endif

// How many products one instruction adds to a lane.
constexpr int kDepth = 4 / sizeof(Staged);
// How many bytes `stage` and `widen` read.
constexpr int kChunk = 2 * kLanes;
constexpr int64_t kEvenBytes = 0x0E0C0A0806040200;

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Longs = int64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <typename Vector>
Vector clamp(Vector x, Vector low, Vector high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

inline bool any(Ints mask) {
  int64_t bits = 0;
  for (int i = 0; i < kLanes / 2; ++i) bits |= Longs(mask)[i];
  return bits;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The two halves of a chunk's channels, or two vectors on their way to that.
struct Halves {
  Ints low, high;
};

// Pairs the elements of a and b. Within each 128 bits, `low` gets four pairs and `high` the rest.
inline Halves interleave(Shorts a, Shorts b) {
  return {Ints(JAXBLOCK_MM(unpacklo_epi16)(Register(a), Register(b))),
          Ints(JAXBLOCK_MM(unpackhi_epi16)(Register(a), Register(b)))};
}

// 64 bits for each lane. Within each 128 bits, `low` has two lanes and `high` the other two.
struct Wide {
  Longs low, high;
};

inline Wide join(Ints low_words, Ints high_words) {
  return {Longs(JAXBLOCK_MM(unpacklo_epi32)(Register(low_words), Register(high_words))),
          Longs(JAXBLOCK_MM(unpackhi_epi32)(Register(low_words), Register(high_words)))};
}

inline Ints high_words(Wide x) {
  return Ints(JAXBLOCK_MM(shuffle_ps)(Floats(x.low), Floats(x.high), 0b11'01'11'01));
}

// The product of the low words.
inline Longs multiply_words(Longs a, Longs b) {
  return Longs(JAXBLOCK_MM(mul_epi32)(Register(a), Register(b)));
}

inline Longs multiply_unsigned_words(Ints a, Ints b) {
  return Longs(JAXBLOCK_MM(mul_epu32)(Register(a), Register(b)));
}

// A shift of 32 gives zero.
inline Ints shift_in_zeros(Ints x, Ints shift) {
  return Ints(JAXBLOCK_MM(srlv_epi32)(Register(x), Register(shift)));
}

// Copies each odd lane over the even one before it.
inline Ints odd_lanes(Ints x) { return Ints(JAXBLOCK_MM(movehdup_ps)(Floats(x))); }

// These narrow with saturation, taking 64 bits from a and b in turn.
inline Shorts narrow(Ints a, Ints b) {
  return Shorts(JAXBLOCK_MM(packs_epi32)(Register(a), Register(b)));
}

inline Bytes narrow(Shorts a, Shorts b) {
  return Bytes(JAXBLOCK_MM(packs_epi16)(Register(a), Register(b)));
}

inline Shorts add_saturating(Shorts a, Shorts b) {
  return Shorts(JAXBLOCK_MM(adds_epi16)(Register(a), Register(b)));
}

#ifndef JAXBLOCK_AVX2

inline Shorts widen(const int8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

// Puts a chunk's lanes in the order that `interleave` leaves.
inline Halves as_interleaved(Halves h) {
  Register a = Register(h.low), b = Register(h.high);
  return {Ints(_mm512_permutex2var_epi64(a, Register(Longs{0, 1, 4, 5, 8, 9, 12, 13}), b)),
          Ints(_mm512_permutex2var_epi64(a, Register(Longs{2, 3, 6, 7, 10, 11, 14, 15}), b))};
}

// Undoes that.
inline Halves in_order(Halves h) {
  Register a = Register(h.low), b = Register(h.high);
  return {Ints(_mm512_permutex2var_epi64(a, Register(Longs{0, 1, 8, 9, 2, 3, 10, 11}), b)),
          Ints(_mm512_permutex2var_epi64(a, Register(Longs{4, 5, 12, 13, 6, 7, 14, 15}), b))};
}

// Stores four vectors that were narrowed together, each as one row of bytes.
inline void store_rows(char* to, int64_t pitch, Bytes x) {
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const Register rows = _mm512_permutexvar_epi32(Register(order), Register(x));
  store(to, _mm512_castsi512_si128(rows));
  store(to + pitch, _mm512_extracti32x4_epi32(rows, 1));
  store(to + 2 * pitch, _mm512_extracti32x4_epi32(rows, 2));
  store(to + 3 * pitch, _mm512_extracti32x4_epi32(rows, 3));
}

inline Longs by_sign(Longs x, Longs if_negative, Longs otherwise) {
  return x < 0 ? if_negative : otherwise;
}

// The high words of the even lanes' products and of the odd lanes', in turn.
inline Ints high_words(Longs even, Longs odd) {
  return Ints(_mm512_mask_movehdup_ps(Floats(odd), 0x5555, Floats(even)));
}

// Stores the low bytes of two vectors that were narrowed together.
template <bool AreInterleaved>
void store_chunk(char* to, Shorts x) {
  const Ints order =
      AreInterleaved ? Ints{0, 1, 4, 5, 8, 9, 12, 13} : Ints{0, 4, 8, 12, 1, 5, 9, 13};
  const Register bytes = _mm512_shuffle_epi8(Register(x), _mm512_set1_epi64(kEvenBytes));
  store(to, _mm512_castsi512_si256(_mm512_permutexvar_epi32(Register(order), bytes)));
}

#else

inline Shorts widen(const int8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

inline Halves in_order(Halves h) {
  Register a = Register(h.low), b = Register(h.high);
  return {Ints(_mm256_permute2x128_si256(a, b, 0x20)), Ints(_mm256_permute2x128_si256(a, b, 0x31))};
}

inline Halves as_interleaved(Halves h) { return in_order(h); }

inline void store_rows(char* to, int64_t pitch, Bytes x) {
  const __m128i left = _mm256_castsi256_si128(Register(x));
  const __m128i right = _mm256_extracti128_si256(Register(x), 1);
  const __m128d upper = __m128d(_mm_unpacklo_epi32(left, right));
  const __m128d lower = __m128d(_mm_unpackhi_epi32(left, right));
  store(to, upper[0]), store(to + pitch, upper[1]);
  store(to + 2 * pitch, lower[0]), store(to + 3 * pitch, lower[1]);
}

inline Longs by_sign(Longs x, Longs if_negative, Longs otherwise) {
  return Longs(_mm256_blendv_pd(__m256d(otherwise), __m256d(if_negative), __m256d(x)));
}

inline Ints high_words(Longs even, Longs odd) {
  return Ints(_mm256_blend_epi32(Register(odd), Register(odd_lanes(Ints(even))), 0x55));
}

template <bool AreInterleaved>
void store_chunk(char* to, Shorts x) {
  const Ints order = AreInterleaved ? Ints{0, 1, 4, 5} : Ints{0, 4, 1, 5};
  const Register bytes = _mm256_shuffle_epi8(Register(x), _mm256_set1_epi64x(kEvenBytes));
  store(to, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, Register(order))));
}

#endif

#ifdef JAXBLOCK_AVX512_VNNI

inline void stage(Staged* to, const int8_t* from) {
  store(to, _mm256_xor_si256(load<__m256i>(from), _mm256_set1_epi8(-128)));
}

inline Ints load_weights(const int8_t* from) { return load<Ints>(from); }

inline Ints dot(Ints acc, Ints x, Ints w) {
  return Ints(_mm512_dpbusd_epi32(Register(acc), Register(x), Register(w)));
}

inline Ints dot_pairs(Ints acc, Ints x, Ints w) {
  return Ints(_mm512_dpwssd_epi32(Register(acc), Register(x), Register(w)));
}

#else

inline void stage(Staged* to, const int8_t* from) { store(to, widen(from)); }

inline Ints load_weights(const int8_t* from) { return Ints(widen(from)); }

inline Ints load_weights(const int16_t* from) { return load<Ints>(from); }

inline Ints dot_pairs(Ints acc, Ints x, Ints w) {
  return acc + Ints(JAXBLOCK_MM(madd_epi16)(Register(x), Register(w)));
}

inline Ints dot(Ints acc, Ints x, Ints w) { return dot_pairs(acc, x, w); }

#endif

}  // namespace jaxblock
