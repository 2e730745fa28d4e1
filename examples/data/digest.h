#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/files.h"

namespace dt::examples {

/// This is a 128-bit hash, as 32 hexadecimal digits.
using Digest = std::string;

[[nodiscard]] Digest digest_of(std::string_view bytes);

/// Names the part of --cache_dir that this release uses. It goes up with any change to a layout there, or to how an
/// input is decoded, tokenized or encoded.
constexpr std::string_view kCacheVersion = "v3";

/// Gives a file's size and times, which any write changes.
[[nodiscard]] std::string stamp_of(const std::filesystem::path& path);

/// Changes when the open file does, whatever has its name by now. One of many MiB is known by its stamp and by samples
/// from all over it, since reading a text encoder at every start would cost much of what a cache saves.
[[nodiscard]] Digest digest_of_file(const InputFile& file);

} // namespace dt::examples
