/* What both models share. `spin -DWITHOUT=GUARD -run MODEL` checks a model without that guard. */

#ifndef WITHOUT
#define WITHOUT 0
#endif
#define unless_removed(guard, condition) (WITHOUT == guard || (condition))

/* Spin's message then has the promise's name. */
inline promise(name, holds) { name = (holds); assert(name) }
