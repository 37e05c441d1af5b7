// A library whose time is in the standard templates that line 12 uses, and in malloc below them.
#include <map>
#include <string>

#include "spin.h"

using Prices = std::map<std::string, long>;
static const Prices prices = {{"a name too long to be stored inline", 1}, {"another such long name", 2}};

APART long count_prices() {
  // The copy is the fault.
  Prices copy = prices;
  __asm__ volatile("" : : "r"(&copy) : "memory");
  return copy.size();
}

extern "C" unsigned run(unsigned long turns) {
  REPEAT(turns, 1000) count_prices();
  return 0;
}
