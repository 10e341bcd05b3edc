#pragma once

#include "nuq.h"

namespace nuq {

void sweep_rows(const nuq_sweep& job, int64_t first, int64_t end);

}  // namespace nuq
