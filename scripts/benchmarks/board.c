/* Calls a model on each record of inputs.bin, and writes its results to outputs.bin. It runs on
   this machine, or on QEMU's mps2-an386 board, where it also prints what each call took.
   calls.h defines INPUT_BYTES, OUTPUT_BYTES, START and CALL. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"

#define COUNT(array) (sizeof array / sizeof *array - 1)
static const size_t input_bytes[] = {INPUT_BYTES 0}, output_bytes[] = {OUTPUT_BYTES 0};
static void *in[COUNT(input_bytes) + 1], *out[COUNT(output_bytes) + 1];

#ifdef ON_BOARD
enum { WATCHED_WORDS = 1 << 14, FILLING = 0x5AFE57AC };
static volatile uint32_t *const timer = (uint32_t *)0x40000000; /* control, value, reload */
void _start(void);

static void power_on(void) {
  *(volatile uint32_t *)0xE000ED88 |= 15 << 20; /* this turns the floating-point unit on */
  _start();
}
static void crash(void) { _Exit(3); }
__attribute__((used, section(".vectors"))) void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, power_on, crash, crash, crash, crash, crash};

static __attribute__((noinline)) int measured_call(void) {
  volatile uint32_t *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int k = 1; k <= WATCHED_WORDS; k++) top[-k] = FILLING;
  timer[1] = timer[2] = UINT32_MAX, timer[0] = 1;
  const uint32_t before = timer[1];
  const int failed = CALL;
  const uint32_t ticks = before - timer[1];
  int depth = WATCHED_WORDS;
  while (depth && top[-depth] == FILLING) depth--;
  printf("%lu %d\n", (unsigned long)ticks, 4 * depth);
  return failed;
}
#else
static int measured_call(void) { return CALL; }
#endif

int main(void) {
  FILE *inputs = fopen("inputs.bin", "rb"), *outputs = fopen("outputs.bin", "wb");
  /* Each array has a block of its own, so that a sanitizer sees any access outside it. */
  for (size_t k = 0; k != COUNT(input_bytes); k++) in[k] = calloc(input_bytes[k], 1);
  for (size_t k = 0; k != COUNT(output_bytes); k++) out[k] = calloc(output_bytes[k], 1);
  START;
  while (fgetc(inputs) != EOF) {
    for (size_t k = 0; k != COUNT(input_bytes); k++) {
      if (fread(in[k], 1, input_bytes[k], inputs) != input_bytes[k]) return 2;
    }
    fputc(measured_call(), outputs);
    for (size_t k = 0; k != COUNT(output_bytes); k++) fwrite(out[k], 1, output_bytes[k], outputs);
  }
  return fclose(outputs);
}
