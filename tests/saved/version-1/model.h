// A program that tensorweld 0.1.0 compiled. Link with: -L FOLDER -lmodel -lm -pthread
//
// Tensors are dense, row-major and aligned to their elements. An element of under 8 bits takes a
// byte. Here `?` is a size that the program works out.
//
//   input 0: "x", f32["rows", 24]
//   output 0: "y", f32[?, 16]
//   "rows" is 1 to 40

#ifndef TENSORWELD_MODEL_H
#define TENSORWELD_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TW_FORMAT_VERSION 1
#define TW_INPUT_COUNT 1
#define TW_OUTPUT_COUNT 1
#define TW_MAX_RANK 32

enum {
  TW_OK = 0,
  TW_BAD_ARGUMENT = 1,  // a shape outside the saved ranges, a failed check, too small a buffer
  TW_BAD_FILE = 2,      // the weights are missing, cut off or changed
  TW_BAD_PROCESSOR = 3,
  TW_NO_MEMORY = 4,
  TW_STOPPED = 5
};

typedef struct tw_model tw_model;

typedef struct {
  void *data;
  int64_t capacity;  // of an output's data, in bytes
  int64_t rank;
  int64_t shape[TW_MAX_RANK];
} tw_tensor;

// Start it as zeros. A null pointer may stand for one.
typedef struct {
  // If set, a long tw_run calls it about every 0.1 s, and stops unless it returns 0.
  int64_t (*should_stop)(void *user);
  void *user;
  int64_t variant;     // of the code that ran, as the manifest lists them
  char message[2048];  // why a call failed
} tw_status;

// Tests the processor, and maps and verifies the weights. With 0 threads there is one for each core.
int64_t tw_open(const char *folder, int64_t threads, tw_model **model, tw_status *status);

// Any number of threads may call this at once. It sets each output's rank and shape. An output whose
// data is null gets new memory, which is the caller's to free unless the call fails. An output must
// not overlap an input, except that it may be the very input that it is listed as overwriting.
int64_t tw_run(tw_model *model, const tw_tensor *inputs, tw_tensor *outputs, tw_status *status);

void tw_free(void *data);
void tw_close(tw_model *model);

#ifdef __cplusplus
}
#endif

#endif
