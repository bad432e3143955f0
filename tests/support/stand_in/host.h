// CUDA's and HIP's device language on the host. WAVE is the wave size, and HIP is defined for that
// dialect. Each thread of a block is a fiber. A wave runs alone until its next barrier, so a missing
// barrier gives a wrong result; a barrier or shuffle that only some threads reach is a fault.
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

namespace host {
struct Extents { unsigned x, y, z; };
enum Stop { DONE, BARRIER, SHUFFLE };
constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 1 << 18;

struct Fiber {
  jmp_buf resume;
  char *stack;
  Stop stop;
  int line, shuffles;
  unsigned long long offered[2];
};

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static unsigned current, threads;
static const char *fault;
static void (*entry)(void **);
static void **parameters;

[[gnu::noinline]] static void stop(Stop why, int line) {
  fibers[current].stop = why, fibers[current].line = line;
  if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] static void fail(const char *cause) {
  fault = cause;
  _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) entry(parameters), stop(DONE, 0);
}

[[gnu::noinline]] static void resume(Fiber &fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack = (char *)__builtin_malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

[[gnu::destructor]] static void drop_fibers() {
  for (Fiber &fiber : fibers) __builtin_free(fiber.stack), fiber.stack = nullptr;
}

template <class To, class From> To bits_of(From x) {
  To y = 0;
  __builtin_memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}

template <class T> T shuffle(T x, unsigned bits, int line) {
  static_assert(sizeof x >= 4, "the vendors shuffle only words");
  if (bits >= WAVE || (current | WAVE - 1) >= threads) fail("a shuffle needs lanes that are absent");
  const int turn = fibers[current].shuffles++ % 2;
  fibers[current].offered[turn] = bits_of<unsigned long long>(x);
  stop(SHUFFLE, line);
  return bits_of<T>(fibers[current ^ bits].offered[turn]);
}

template <unsigned... at> struct Positions {};

template <class... Ts, unsigned... at>
void call(void (*kernel)(Ts...), void **values, Positions<at...>) {
  kernel(*(Ts *)values[at]...);
}

template <class... Ts> void call(void (*kernel)(Ts...), void **values) {
  call(kernel, values, Positions<__integer_pack(sizeof...(Ts))...>());
}

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T *> = true;

template <class... Ts> const char *sizes_of(void (*)(Ts...)) {
  static const char sizes[] = {(is_pointer<Ts> ? 'p' : char(sizeof(Ts)))..., 0};
  return sizes;
}
}  // namespace host

static host::Extents threadIdx, blockIdx, blockDim, gridDim;

namespace host {
static Extents unravel(unsigned long n, Extents in) {
  return {unsigned(n % in.x), unsigned(n / in.x % in.y), unsigned(n / in.x / in.y)};
}

// Whether these threads have all stopped at one place, and for this reason.
static bool are_at(Stop why, unsigned first, unsigned end) {
  for (unsigned n = first; n < end && !fault; n++)
    if (fibers[n].stop != fibers[first].stop || fibers[n].line != fibers[first].line)
      fault = "threads parted at a shuffle or barrier";
  return !fault && fibers[first].stop == why;
}

static void run_wave(unsigned first) {
  const unsigned end = first + WAVE < threads ? first + WAVE : threads;
  for (unsigned n = first; n < end; n++) fibers[n].shuffles = 0;
  do {
    for (current = first; current < end && !fault; current++)
      threadIdx = unravel(current, blockDim), resume(fibers[current]);
  } while (are_at(SHUFFLE, first, end));
}

static void run_block(bool backwards) {
  const unsigned waves = (threads + WAVE - 1) / WAVE;
  do {
    for (unsigned n = 0; n < waves; n++) run_wave((backwards ? waves - 1 - n : n) * WAVE);
  } while (are_at(BARRIER, 0, threads));
}

// Blocks run last to first, and their waves in both orders, so that no order can be relied on.
static const char *launch(void (*kernel)(void **), const unsigned *extents, void **values) {
  gridDim = {extents[0], extents[1], extents[2]}, blockDim = {extents[3], extents[4], extents[5]};
  entry = kernel, parameters = values, threads = blockDim.x * blockDim.y * blockDim.z;
  fault = nullptr;
  for (unsigned long n = 1ul * gridDim.x * gridDim.y * gridDim.z; n-- && !fault;) {
    blockIdx = unravel(n, gridDim);
    run_block(n % 2);
  }
  if (fault) drop_fibers();
  return fault;
}
}  // namespace host

#define EXPORT(kernel)                                                                 \
  extern "C" const char *sizes_of_##kernel() { return host::sizes_of(kernel); }        \
  extern "C" const char *launch_##kernel(const unsigned *extents, void **values) {     \
    return host::launch([](void **xs) { host::call(kernel, xs); }, extents, values);   \
  }

// What -fsanitize calls.
#define UNDEFINED(what) \
  extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_##what() { host::fail(#what); }
UNDEFINED(type_mismatch_v1) UNDEFINED(out_of_bounds) UNDEFINED(shift_out_of_bounds)
UNDEFINED(add_overflow) UNDEFINED(sub_overflow) UNDEFINED(mul_overflow)
UNDEFINED(negate_overflow) UNDEFINED(divrem_overflow)

#define __syncthreads() host::stop(host::BARRIER, __LINE__)
#ifdef HIP
#define __shfl_xor(x, bits) host::shuffle(x, bits, __LINE__)
#else
#define __shfl_xor_sync(lanes, x, bits) host::shuffle(x, (lanes) == ~0u ? (bits) : WAVE, __LINE__)
#endif

// The stand-in's handle of a condition is the address of its value.
extern "C" void cudaGraphSetConditional(unsigned long long handle, unsigned value) {
  *(unsigned *)handle = value;
}

#define ATOMIC(name, new_value) \
  template <class T> T atomic##name(T *p, decltype(+*p) y) { T x = *p; *p = new_value; return x; }
ATOMIC(Add, 0ull + x + y) ATOMIC(Min, x < y ? x : y) ATOMIC(Max, x > y ? x : y)
ATOMIC(And, x & y) ATOMIC(Or, x | y) ATOMIC(Xor, x ^ y)

#define VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                   \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };             \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short)
VECTORS(ushort, unsigned short) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(float, float) VECTORS(double, double)

extern "C" {
#define DECLARE(name) float name##f(float) noexcept; double name(double) noexcept;
DECLARE(fabs) DECLARE(sqrt) DECLARE(floor) DECLARE(ceil) DECLARE(rint)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
}

inline unsigned __float_as_uint(float x) { return host::bits_of<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return host::bits_of<float>(x); }
inline long long __double_as_longlong(double x) { return host::bits_of<long long>(x); }
inline double __longlong_as_double(long long x) { return host::bits_of<double>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// The PTX instructions that the CUDA dialect writes inline.
inline float ptx_cvt_f32_f16(unsigned short x) { return host::bits_of<_Float16>(x); }
inline unsigned short ptx_cvt_rn_f16_f32(float x) {
  return host::bits_of<unsigned short>((_Float16)x);
}
inline int ptx_dp4a_u32_s32(unsigned a, unsigned b, unsigned total) {
  for (int at = 0; at < 32; at += 8) total += (unsigned char)(a >> at) * (signed char)(b >> at);
  return total;
}
