// The kernels that are compiled again for the amx level.
#include "backward.cpp"
#include "forward.cpp"
