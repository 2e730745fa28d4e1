#include "runtime/paging/model_files.h"

#include <ATen/ops/from_blob.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/safetensors.h"
#include "dt/errors.h"
#include "offload/direct_file.h"
#include "runtime/paging/packing.h"

namespace dt::runtime {
namespace {

/// LibTorch runs an operator on this many elements in the calling thread, instead of starting a team for each reader.
constexpr std::int64_t kSerialElements = 32768;

} // namespace

class ModelFiles::File {
 public:
  explicit File(const InputFile& input)
      : file_(offload::DirectFile::reopen(input.descriptor(), input.path().string())), stamp_(stamp()) {}

  /// A write moves the file's time before it changes a byte, so what passes the check after it was read is sound.
  [[nodiscard]] std::byte* read(std::int64_t offset, std::int64_t bytes, std::byte* buffer) const {
    std::byte* start = file_.read(offset, bytes, buffer);
    if (start == nullptr || stamp() != stamp_) {
      throw InputError(file_.name() +
                       " was changed while dt was reading frozen weights from it. Restore it, leave it alone during "
                       "the run, and start again.");
    }
    return start;
  }

 private:
  [[nodiscard]] std::array<std::int64_t, 3> stamp() const {
    struct stat status{};
    fstat(file_.descriptor(), &status);
    return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  offload::DirectFile file_;
  std::array<std::int64_t, 3> stamp_;
};

class ModelFiles::FileBacking final : public Backing {
 public:
  struct Source {
    std::shared_ptr<const File> file;
    std::int64_t offset = 0;
    at::ScalarType dtype = at::kFloat;
  };

  FileBacking(const RankContext& rank, const Bucket& bucket, std::shared_ptr<offload::IoPool> pool,
              std::vector<Source> sources)
      : rank_(rank), bucket_(bucket), pool_(std::move(pool)), sources_(std::move(sources)) {
    entry_ = rank.memory.ledger().add(offload::Tier::Disk, "frozen weights",
                                      file_bytes(bucket.share) / rank.world.local_size());
  }

  void read(Range range, const at::Tensor& into) const override {
    const PackedSink sink = [&](Range part, const at::Tensor& packed) {
      const at::Tensor place = into.narrow(0, part.begin - range.begin, part.size());
      if (packed.scalar_type() == place.scalar_type()) {
        std::memcpy(place.data_ptr(), packed.const_data_ptr(), place.nbytes());
      } else {
        place.copy_(packed);
      }
    };
    std::vector<offload::IoPool::Piece> pieces;
    for (std::size_t index = 0; index < sources_.size() && !rank_.memory.hollow(); ++index) {
      const Parameter& parameter = bucket_.parameters[index];
      const std::int64_t numel = parameter.range.intersect(range).empty() ? 0 : parameter.place.size();
      const std::int64_t step = pool_->piece_bytes() / width_of(index);
      for (std::int64_t first = 0; first < numel; first += step) {
        pieces.emplace_back([this, &sink, index, elements = Range{first, std::min(first + step, numel)}](
                                std::byte* buffer) { read_piece(index, elements, buffer, sink); });
      }
    }
    pool_->run(std::move(pieces));
    rank_.memory.ledger().count({.read = file_bytes(range)});
    rank_.device.clock().spend_disk(file_bytes(range));
  }

 private:
  [[nodiscard]] std::int64_t width_of(std::size_t index) const {
    return static_cast<std::int64_t>(c10::elementSize(sources_[index].dtype));
  }

  [[nodiscard]] std::int64_t file_bytes(Range range) const {
    std::int64_t bytes = 0;
    for (std::size_t index = 0; index < sources_.size(); ++index) {
      const Parameter& parameter = bucket_.parameters[index];
      bytes += parameter.range.intersect(range).empty() ? 0 : parameter.place.size() * width_of(index);
    }
    return bytes;
  }

  void read_piece(std::size_t index, Range elements, std::byte* buffer, const PackedSink& sink) const {
    const Source& source = sources_[index];
    const std::int64_t width = width_of(index);
    void* start = source.file->read(source.offset + (elements.begin * width), elements.size() * width, buffer);
    if (source.offset % width != 0) { // The format allows an element at any address; kernels do not.
      start = std::memmove(buffer, start, elements.size() * width);
    }
    const at::Tensor values = at::from_blob(start, {elements.size()}, source.dtype);
    const bool converted = bucket_.has_fp8() || source.dtype != bucket_.dtype;
    const std::int64_t step = converted ? kSerialElements : elements.size();
    for (std::int64_t done = 0; done < elements.size(); done += step) {
      pack(bucket_, bucket_.parameters[index], elements.begin + done, values.slice(0, done, done + step), sink);
    }
  }

  RankContext rank_;
  const Bucket& bucket_;
  std::shared_ptr<offload::IoPool> pool_;
  std::vector<Source> sources_;
  offload::Ledger::Entry entry_;
};

// A dry run may know a tensor by its shape alone, and then takes it that a file will hold it.
bool ModelFiles::holds(const Incoming& parameter, bool hollow) {
  const auto& stored = parameter.stored;
  return stored && (file_range_of(*stored) != nullptr || (hollow && !stored->read));
}

std::shared_ptr<const Backing> ModelFiles::back(const Bucket& bucket, std::span<const Incoming> parameters) {
  if (!pool_) {
    pool_ = std::make_shared<offload::IoPool>(rank_.memory, bucket_size_);
  }
  std::vector<FileBacking::Source> sources;
  for (const Incoming& parameter : parameters) {
    FileBacking::Source& source = sources.emplace_back();
    source.dtype = parameter.stored->dtype;
    if (!rank_.memory.hollow()) {
      const FileRange& range = *file_range_of(*parameter.stored);
      std::shared_ptr<const File>& file = files_[range.file->descriptor()];
      if (!file) {
        file = std::make_shared<const File>(*range.file);
      }
      source.file = file;
      source.offset = range.offset;
    }
  }
  return std::make_shared<const FileBacking>(rank_, bucket, pool_, std::move(sources));
}

} // namespace dt::runtime
