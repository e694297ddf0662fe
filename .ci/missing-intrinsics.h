// What the kernel uses and SIMDe lacks, for emulating-c++.
#include <simde/x86/avx512.h>

inline simde__m512 emulated_movehdup(simde__m512 x) {
  for (int i = 0; i < 16; i += 2) x[i] = x[i + 1];
  return x;
}

#define _mm512_movehdup_ps(x) emulated_movehdup(x)
#define _mm512_mask_movehdup_ps(rest, mask, x) _mm512_mask_mov_ps(rest, mask, emulated_movehdup(x))
