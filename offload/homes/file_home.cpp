#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/files.h"
#include "base/safetensors.h"
#include "offload/direct_file.h"
#include "offload/homes/memory_home.h"
#include "offload/io_pool.h"

namespace dt::offload {
namespace {

/// LibTorch runs an operator on this many elements in the calling thread, instead of starting a team for each reader.
constexpr std::int64_t kSerialElements = 32768;

/// A frozen bucket that stays in the files that its model came from.
///
/// The files stay open, so they may be renamed, replaced or deleted. One that is changed in place makes every later
/// read throw InputError.
class FileHome final : public Home {
 public:
  explicit FileHome(const HomeRequest& request) : memory_(request.resources.memory), format_(request.format) {
    HomeResources& resources = request.resources;
    pool_ = memory_.io_pool.lock();
    if (!pool_) {
      memory_.io_pool = pool_ = std::make_shared<IoPool>(memory_, resources.bucket_size);
    }
    for (const StoredTensor& stored : request.sources) {
      Source& source = sources_.emplace_back(Source{.dtype = stored.dtype});
      memory_.access([&] {
        const FileRange* range = file_range_of(stored);
        TORCH_CHECK(range != nullptr, "a tensor of ", stored.origin, " has a shape, but no values");
        std::shared_ptr<const DirectFile>& file = resources.files[range->file->descriptor()];
        if (!file && !request.page_cached) {
          file = std::make_shared<const DirectFile>(
              DirectFile::reopen(range->file->descriptor(), range->file->path().string()));
        }
        source = {range->file, file, range->offset, stored.dtype};
      });
    }
    entry_ =
        memory_.ledger().add(Tier::Disk, request.purpose, file_bytes(request.shard) / resources.world.local_size());
  }

  [[nodiscard]] bool is_prefilled() const override { return true; }

  /// `range` covers whole tensors.
  void read(Range range, const at::Tensor& into) const override {
    const Sink sink = [&](std::int64_t offset, const at::Tensor& stored) {
      const at::Tensor target = into.narrow(0, offset - range.begin, stored.numel());
      if (stored.scalar_type() == target.scalar_type()) {
        std::memcpy(target.data_ptr(), stored.const_data_ptr(), target.nbytes());
      } else {
        target.copy_(stored);
      }
    };
    memory_.access([&] {
      std::vector<IoPool::Piece> pieces;
      for (std::size_t index = 0; index < sources_.size(); ++index) {
        const std::int64_t numel = elements_in(range, index);
        const std::int64_t step = pool_->piece_bytes() / sources_[index].width();
        for (std::int64_t first = 0; first < numel; first += step) {
          pieces.emplace_back([this, &sink, index, elements = Range{first, std::min(first + step, numel)}](
                                  std::byte* buffer) { read_piece(index, elements, buffer, sink); });
        }
      }
      pool_->run(std::move(pieces));
    });
    memory_.ledger().count({.read = file_bytes(range)});
    memory_.device().clock().spend_disk(file_bytes(range));
  }

  /// A model's own files are never written.
  [[nodiscard]] std::shared_ptr<Home> writable_copy() const override {
    const at::Tensor copy = memory_.on_host(Purpose::FrozenWeights, format_.numel(), format_.dtype(), Pinned::IfRoom);
    read({0, format_.numel()}, copy);
    return std::make_shared<MemoryHome>(Tier::Host, copy);
  }

 private:
  struct Source {
    std::shared_ptr<const InputFile> opened;
    /// This is null where reads go through the page cache.
    std::shared_ptr<const DirectFile> file;
    std::int64_t offset = 0;
    at::ScalarType dtype = at::kFloat;

    [[nodiscard]] std::int64_t width() const { return static_cast<std::int64_t>(c10::elementSize(dtype)); }
  };

  [[nodiscard]] std::int64_t elements_in(Range range, std::size_t index) const {
    return format_.range_of(index).intersect(range).empty() ? 0 : format_.member(index).seen.size();
  }

  [[nodiscard]] std::int64_t file_bytes(Range range) const {
    std::int64_t bytes = 0;
    for (std::size_t index = 0; index < sources_.size(); ++index) {
      bytes += elements_in(range, index) * sources_[index].width();
    }
    return bytes;
  }

  void read_piece(std::size_t index, Range elements, std::byte* buffer, const Sink& sink) const {
    const Source& source = sources_[index];
    const std::int64_t width = source.width();
    const std::int64_t offset = source.offset + (elements.begin * width);
    void* start = buffer;
    if (source.file) {
      start = source.file->read(offset, elements.size() * width, buffer);
    } else {
      source.opened->read(offset, elements.size() * width, buffer);
    }
    // A write moves the file's time before it changes a byte, so what passes the check after it was read is sound.
    source.opened->check_unchanged();
    TORCH_CHECK(start != nullptr, source.opened->path().string(), " has been cut short");
    if (source.offset % width != 0) { // The format allows an element at any address, but kernels do not.
      start = std::memmove(buffer, start, elements.size() * width);
    }
    const at::Tensor values = at::from_blob(start, {elements.size()}, source.dtype);
    const std::int64_t step =
        format_.is_encoded() || source.dtype != format_.dtype() ? kSerialElements : elements.size();
    for (std::int64_t done = 0; done < elements.size(); done += step) {
      format_.encode(index, elements.begin + done, values.slice(0, done, done + step), sink);
    }
  }

  Memory& memory_;
  const StoredFormat& format_;
  std::shared_ptr<IoPool> pool_;
  std::vector<Source> sources_;
  Ledger::Entry entry_;
};

} // namespace

bool is_in_file(const StoredTensor& tensor) {
  return file_range_of(tensor) != nullptr || !tensor.read;
}

std::shared_ptr<Home> file_home(const HomeRequest& request) {
  return request.tier == Tier::Disk ? std::make_shared<FileHome>(request) : nullptr;
}

} // namespace dt::offload
