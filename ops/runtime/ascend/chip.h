// What the host asks of CANN's runtime.
#pragma once

#include <functional>

#include "../entry.h"

namespace pk::ascend {

// The AI cores of the context's device. Refuses any chip but Atlas A2 and A3.
int available_blocks(const pk_context& context);

// Where the current device keeps its cross-core flags.
uint64_t ffts_address();

// For a RollCall. Two words from here on are unlike anything that a workspace may hold.
int64_t fresh_ticket();

// Runs `launch`, and throws what the runtime has to say against it.
void checked_launch(const std::function<void()>& launch);

inline void refuse_unless(bool served, const std::string& reason) {
  if (!served) throw Error{PK_UNSUPPORTED, reason};
}

}  // namespace pk::ascend
