// Overloads and template instances, which must keep rows of their own.
#include "spin.h"

namespace geo {

APART unsigned area(int x, unsigned long turns) {
  unsigned state = x;
  SPIN(turns, state)
  return state;
}

APART unsigned area(double x, unsigned long turns) {
  unsigned state = x;
  SPIN(turns, state)
  return state;
}

APART unsigned area(char) { return 0; }

template <typename T, int Size> struct Grid {
  APART static unsigned relax(unsigned long turns) {
    unsigned state = Size;
    SPIN(turns, state)
    return state;
  }
};

template struct Grid<float, 2>;

} // namespace geo

extern "C" APART unsigned run(unsigned long turns) {
  return geo::Grid<double, 3>::relax(turns * 6 / 10) + geo::area(1, turns / 5) +
         geo::area(2.0, turns / 5);
}
