// Virtual calls, exceptions and cancellation, a known number of times.
#include <pthread.h>
#include <unistd.h>

#include <stdexcept>

#define WHOLE __attribute__((noinline))

static volatile int sink;

struct Shape {
  virtual int sides() const = 0;
};
struct Triangle : Shape {
  WHOLE int sides() const override { return 3 + sink; }
};
struct Square : Shape {
  WHOLE int sides() const override { return 4 * sink; }
};
struct Guard {
  WHOLE ~Guard() { sink = sink + 1; }
};

WHOLE int forwards(const Shape *shape) { return shape->sides(); }
WHOLE void throws() { throw std::runtime_error("planned"); }
WHOLE void passes() {
  Guard guard;
  throws();
}
WHOLE void *waits(void *) {
  Guard guard;
  for (;;)
    pause();
}

extern "C" unsigned run(unsigned long) {
  static const Triangle triangle;
  static const Square square;
  const Shape *volatile shapes[] = {&triangle, &square, &square};
  for (int turn = 0; turn < 30; turn++)
    sink = shapes[turn % 3]->sides() + forwards(shapes[0]);
  for (volatile int turn = 0; turn < 7; turn = turn + 1)
    try {
      passes();
    } catch (const std::runtime_error &) {
    }
  pthread_t thread;
  pthread_create(&thread, nullptr, waits, nullptr);
  pthread_cancel(thread);
  return pthread_join(thread, nullptr);
}
