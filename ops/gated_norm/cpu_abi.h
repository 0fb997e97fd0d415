/* The path at which release 0.2 installed abi.h. */
#include "abi.h"
