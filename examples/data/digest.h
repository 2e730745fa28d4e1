#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace dt::examples {

/// A 128-bit hash, as 32 hexadecimal digits.
using Digest = std::string;

[[nodiscard]] Digest digest_of(std::string_view bytes);

/// Names the part of --cache_dir that this release uses. It goes up with any change to a layout there, or to how an
/// input is decoded, tokenized or encoded.
constexpr std::string_view kCacheVersion = "v2";

/// A file's size and times, which any write changes.
[[nodiscard]] std::string stamp_of(const std::filesystem::path& path);

/// Changes when the file does. One of many MiB is known by its stamp and by samples from all over it, since
/// reading a text encoder at every start would cost much of what a cache saves. A rehearsal reads nothing.
[[nodiscard]] Digest digest_of_file(const std::filesystem::path& path);

/// Changes when any file directly in the folder does.
[[nodiscard]] Digest digest_of_folder(const std::filesystem::path& folder);

} // namespace dt::examples
