// Rust cannot throw a C++ exception, and TransformerEngine's callers catch this one.

#include <stdexcept>

extern "C" [[noreturn]] void mxcast_throw(const char *message) {
  throw std::runtime_error(message);
}
