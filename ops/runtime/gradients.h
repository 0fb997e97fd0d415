// The checks that every backward pass makes on the gradients that it reads and writes.
#pragma once

#include "entry.h"

namespace pk {

inline void require_incoming_gradient(const char* name, const pk_tensor& gradient,
                                      const pk_tensor& of, int rank) {
  if (present(gradient) != present(of)) {
    throw Error{PK_INVALID_ARGUMENT,
                name + std::string(" must be present exactly when its tensor is")};
  }
  const auto size = [&](int axis) { return of.shape[axis]; };
  if (rank == 1) require_optional(name, gradient, Kind::kFloat, {size(0)});
  if (rank == 2) require_optional(name, gradient, Kind::kFloat, {size(0), size(1)});
  if (rank == 3) require_optional(name, gradient, Kind::kFloat, {size(0), size(1), size(2)});
  if (rank == 4) {
    require_optional(name, gradient, Kind::kFloat, {size(0), size(1), size(2), size(3)});
  }
}

inline void require_gradient(const char* name, const pk_tensor& gradient, const pk_tensor& of,
                             int rank) {
  require_incoming_gradient(name, gradient, of, rank);
  require_writable(name, gradient, rank);
}

}  // namespace pk
