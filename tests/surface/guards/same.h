/* The assertions of which the record of a C header is made. */

#include <stddef.h>

#define SAME_TYPE(name, ...) \
  _Static_assert(__builtin_types_compatible_p(name, __VA_ARGS__), #name " has another type")

/* Taking its address makes the linker look for the function. */
#define SAME_FUNCTION(name, ...)            \
  SAME_TYPE(__typeof__(name), __VA_ARGS__); \
  __typeof__(name) *const uses_##name = name

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name " has another value")

/* These two compare a struct with the record's copy, whose tag starts with `released_`. */
#define SAME_SIZE(name) SAME_VALUE(sizeof(name), sizeof(struct released_##name))

#define SAME_FIELD(name, field)                                                                \
  SAME_TYPE(__typeof__(((name *)0)->field), __typeof__(((struct released_##name *)0)->field)); \
  SAME_VALUE(offsetof(name, field), offsetof(struct released_##name, field))
