/* The module `spinner`, whose spin() calls `kernel` ten times. */
#include <Python.h>

#include "spin.h"

APART unsigned kernel(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

static PyObject *spin(PyObject *module, PyObject *unused) {
  unsigned long turns = turns_for(0, NULL, 0.05), sum = 0;
  for (int call = 0; call < 10; call++)
    sum += kernel(turns);
  return PyLong_FromUnsignedLong(sum);
}

static PyMethodDef methods[] = {{"spin", spin, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "spinner", NULL, -1, methods};

PyMODINIT_FUNC PyInit_spinner(void) { return PyModule_Create(&definition); }
