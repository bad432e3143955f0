// CUDA's and HIP's device language on the host. Each thread of a block is a fiber, which runs until
// it must wait for others. WAVE is the wave size, and HIP is defined for that dialect.
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

namespace host {
struct Extents { unsigned x, y, z; };
struct Meeting { unsigned arrived, round; };
constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 1 << 18;

struct Fiber {
  jmp_buf resume;
  char *stack;
  bool is_running;
  unsigned long long offered;
};

static Fiber fibers[MAX_THREADS];
static Meeting block_meeting, wave_meetings[MAX_THREADS / WAVE];
static jmp_buf scheduler;
static unsigned current, threads, events;
static const char *fault;
static void (*entry)(void **);
static void **parameters;

[[gnu::noinline]] static void yield() {
  if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] static void fail(const char *cause) {
  fault = cause;
  _longjmp(scheduler, 1);
}

static void meet(Meeting &meeting, unsigned count) {
  const unsigned round = meeting.round;
  events++;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  do yield(); while (meeting.round == round);
}

static void serve() {
  for (;;) {
    entry(parameters);
    fibers[current].is_running = false, events++;
    yield();
  }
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

template <class T> T shuffle(T x, unsigned bits) {
  const unsigned wave = current / WAVE, rest = threads - wave * WAVE, source = current ^ bits;
  if (bits >= WAVE || source >= threads) fail("a shuffle reads a lane that does not exist");
  fibers[current].offered = bits_of<unsigned long long>(x);
  meet(wave_meetings[wave], rest < WAVE ? rest : WAVE);
  const T taken = bits_of<T>(fibers[source].offered);
  meet(wave_meetings[wave], rest < WAVE ? rest : WAVE);
  return taken;
}

template <unsigned... at> struct Positions {};

template <class... Ts, unsigned... at>
void call(void (*kernel)(Ts...), void **values, Positions<at...>) {
  kernel(*(Ts *)values[at]...);
}

template <class... Ts> void call(void (*kernel)(Ts...), void **values) {
  call(kernel, values, Positions<__integer_pack(sizeof...(Ts))...>());
}

template <class... Ts> const char *sizes_of(void (*)(Ts...)) {
  static const char sizes[] = {sizeof(Ts)..., 0};
  return sizes;
}
}  // namespace host

static host::Extents threadIdx, blockIdx, blockDim, gridDim;

namespace host {
static Extents unravel(unsigned long n, Extents in) {
  return {unsigned(n % in.x), unsigned(n / in.x % in.y), unsigned(n / in.x / in.y)};
}

static void run_block(bool backwards) {
  for (unsigned n = 0; n < threads; n++) fibers[n].is_running = true;
  for (bool is_running = true; is_running && !fault;) {
    const unsigned before = events;
    is_running = false;
    for (unsigned n = 0; n < threads && !fault; n++) {
      current = backwards ? threads - 1 - n : n;
      if (!fibers[current].is_running) continue;
      threadIdx = unravel(current, blockDim);
      resume(fibers[current]);
      is_running |= fibers[current].is_running;
    }
    if (is_running && !fault && events == before) fault = "not all threads reach a barrier";
  }
}

// Blocks run last to first, and their threads in both orders, so that no order can be relied on.
static const char *launch(void (*kernel)(void **), const unsigned *extents, void **values) {
  gridDim = {extents[0], extents[1], extents[2]}, blockDim = {extents[3], extents[4], extents[5]};
  entry = kernel, parameters = values, threads = blockDim.x * blockDim.y * blockDim.z;
  fault = nullptr, block_meeting = {};
  for (Meeting &meeting : wave_meetings) meeting = {};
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

// What -fsanitize=alignment calls. A GPU faults on such an access.
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_type_mismatch_v1(void *, void *) {
  host::fail("a misaligned address");
}

inline void __syncthreads() { host::meet(host::block_meeting, host::threads); }
#ifdef HIP
template <class T> T __shfl_xor(T x, int bits) { return host::shuffle(x, bits); }
#else
template <class T> T __shfl_xor_sync(unsigned lanes, T x, int bits) {
  if (lanes != ~0u) host::fail("only whole warps can shuffle here");
  return host::shuffle(x, bits);
}
#endif

#define ATOMIC(name, new_value) \
  template <class T> T atomic##name(T *p, decltype(+*p) y) { T x = *p; *p = new_value; return x; }
ATOMIC(Add, x + y) ATOMIC(Min, x < y ? x : y) ATOMIC(Max, x > y ? x : y)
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
