// The kernel that is compiled again for the amx level.
#include "chunk.cpp"
