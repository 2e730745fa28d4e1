#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "examples/data/notes.h"
#include "examples/data/record.h"
#include "examples/data/split.h"

namespace dt::examples {

/// Names the images, caption files and tables of a data set's folder that `records` leave out. `files` are all those
/// under `root`, from which `split` was chosen.
void note_unread_files(const std::filesystem::path& root, const std::vector<std::string>& files, const Split& split,
                       std::span<const Record> records, Notes& notes);

} // namespace dt::examples
