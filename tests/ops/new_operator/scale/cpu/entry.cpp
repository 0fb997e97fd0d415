#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_scale, pk_scale_args, kScale, pk::validated(args))
