#pragma once

#include "launcher/choices.h"
#include "launcher/config_file.h"
#include "launcher/reader.h"

namespace dt::launcher {

/// Read every other source first: what the file means depends on the precision, and on the parts of the batch.
void read_deepspeed_file(Entries file, std::optional<int> ranks, Choices& choices);

/// DeepSpeed has a folder for the optimizer and one for the weights, and dt has one for both. Call it once the offload
/// devices have been offered.
void offer_nvme_path(Reader& reader, const Choices& choices, const std::string& optimizer_key,
                     const std::string& param_key);

} // namespace dt::launcher
