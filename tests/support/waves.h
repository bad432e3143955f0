// Enough of CUDA and HIP to run their source on one CPU thread. Each GPU thread is a fiber.
//
// A wave runs alone until its next barrier, so a missing barrier gives a wrong result. A shuffle
// that part of a wave does not reach, or a barrier that part of a workgroup does not, is counted.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

enum Stop { DONE, BARRIER, SHUFFLE };
struct Fiber {
  jmp_buf resume;
  Stop stop;
  int line;
  unsigned long long offered[2];
  int shuffles;
};

static struct { unsigned x; } threadIdx, blockIdx;
static Fiber fibers[1024];
static unsigned started;
static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;

static __attribute__((noinline)) void stop(Stop why, int line) {
  Fiber &self = fibers[threadIdx.x];
  self.stop = why, self.line = line;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) stop(DONE, 0), kernel(arguments);
}

static __attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (thread < started) _longjmp(fibers[thread].resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
  makecontext(&context, serve, 0);
  started++;
  setcontext(&context);
}

static bool together(unsigned first, unsigned end) {
  for (unsigned t = first; t < end; t++)
    if (fibers[t].stop != fibers[first].stop || fibers[t].line != fibers[first].line) return false;
  return true;
}

// Returns whether all threads kept together.
extern "C" int launch(void (*entry)(void **), void **given, unsigned groups, unsigned threads) {
  kernel = entry, arguments = given;
  while (started < threads) resume(started);
  for (blockIdx.x = groups; blockIdx.x--;) {
    do {
      for (unsigned n = 0, waves = (threads + WAVE - 1) / WAVE; n < waves; n++) {
        unsigned first = (blockIdx.x % 2 ? waves - 1 - n : n) * WAVE;
        unsigned end = first + WAVE < threads ? first + WAVE : threads;
        for (unsigned t = first; t < end; t++) fibers[t].shuffles = 0;
        do {
          for (unsigned t = first; t < end; t++) resume(t);
          bool is_short = fibers[first].stop == SHUFFLE && end - first < WAVE;
          if (!together(first, end) || is_short) return started = 0;
        } while (fibers[first].stop == SHUFFLE);
      }
      if (!together(0, threads)) return started = 0;
    } while (fibers[0].stop == BARRIER);
  }
  return 1;
}

template <class To, class From> static To bits(From x) {
  To y = 0;
  memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}

template <class T> static T shuffle(T x, unsigned mask, int line) {
  static_assert(sizeof x >= 4, "the vendors shuffle only words");
  unsigned self = threadIdx.x, turn = fibers[self].shuffles++ % 2;
  fibers[self].offered[turn] = bits<unsigned long long>(x);
  stop(SHUFFLE, line);
  return bits<T>(fibers[mask < WAVE ? self ^ mask : self].offered[turn]);
}

#define __syncthreads() stop(BARRIER, __LINE__)
#define __shfl_xor(x, mask) shuffle(x, mask, __LINE__)
#define __shfl_xor_sync(lanes, x, mask) shuffle(x, mask, __LINE__)
#define __float_as_uint bits<unsigned, float>
#define __uint_as_float bits<float, unsigned>
#define __double_as_longlong bits<long long, double>
#define __longlong_as_double bits<double, long long>
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
static int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

#define ATOMIC(name, result) \
  template <class T> static void name(T *p, T y) { T x = *p; *p = (T)(result); }
ATOMIC(atomicAdd, (unsigned)x + (unsigned)y)
ATOMIC(atomicMin, x < y ? x : y)
ATOMIC(atomicMax, x > y ? x : y)
ATOMIC(atomicAnd, x & y)
ATOMIC(atomicOr, x | y)
ATOMIC(atomicXor, x ^ y)

#define VECTORS(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  static name##2 make_##name##2(T x, T y) { return {x, y}; } \
  static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(double, double)
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)

// PTX instructions, with their types in their names.
static float cvt_f32_f16(unsigned short x) { return bits<_Float16>(x); }
static unsigned short cvt_rn_f16_f32(float x) { return bits<unsigned short>((_Float16)x); }
static int dp4a_u32_s32(unsigned a, unsigned b, int c) {
  for (int n = 0; n < 32; n += 8) c += (unsigned char)(a >> n) * (signed char)(b >> n);
  return c;
}

// A kernel's argument, as whichever pointer or integer it takes.
struct Argument {
  void *given;
  template <class T> operator T *() { return (T *)given; }
  operator int() { return (int)(long)given; }
};
